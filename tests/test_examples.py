import re
import runpy
import statistics
import subprocess
import sys
from pathlib import Path

import gat
import gcn
import graph_classification
import graph_matching
import pytest
import torch
from example_data import citations, molecules

import sparsa
from sparsa.matching import rrwm, spectral

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("command", "least"),
    [
        ("gcn.py --epochs 60", 85),
        ("conductivity.py --side 24 --steps 100", 0.7),
        ("gat.py --epochs 120", 80),
        ("graphsage.py --nodes 3000 --epochs 10 --batch-size 128", 60),
        ("graph_classification.py --epochs 8", 90),
        ("graph_matching.py --nodes 40 --train 3", 0.9),
        ("lightgcn.py --epochs 15", 0.25),
        ("pruned_linear.py --steps 15 --block 16", 40),
        ("spectral_clustering.py", 80),
        ("tensor_factorization.py --sweeps 10", 0.9),
    ],
)
def test_runs_on_generated_data(command, least, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(EXAMPLES / sys.argv[0]), run_name="__main__")
    assert float(re.findall(r"(?:accuracy|recall@20|fit):? ([\d.]+)", capsys.readouterr().out)[-1]) > least
    assert (tmp_path / "match.png").exists() == ("matching" in command)


@pytest.mark.full
@pytest.mark.parametrize(("name", "published"), [("cora", 0.815), ("citeseer", 0.703)])
def test_gcn_reaches_the_published_accuracy(data, name, published):
    graph = citations(data / "graphs" / f"{name}.npz")
    assert statistics.mean(torch.manual_seed(seed) and gcn.run(graph) for seed in range(10)) == pytest.approx(
        published, abs=0.01
    )


@pytest.mark.full
def test_distributed_gcn_on_cora(data):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    command = [*launcher, EXAMPLES / "distributed_gcn.py", "--data", data / "graphs/cora.npz"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=400, check=True).stdout
    assert float(re.findall(r"([\d.]+)%", output)[0]) == pytest.approx(81.5, abs=1.5)


@pytest.mark.full
@pytest.mark.parametrize("name", ["NCI1", "PROTEINS"])
def test_classifier_trains_on_molecules(data, name):
    assert graph_classification.run(molecules(data / "batches" / f"{name}.npz"), 8) > 0.63


@pytest.mark.full
@pytest.mark.parametrize(("gap", "published"), [(10, (0.985, 1)), (50, (0.914, 1)), (90, (0.637, 0.997))])
def test_matching_reaches_the_published_accuracy(data, gap, published):
    pairs = graph_matching.frame_pairs(data / "matching/cmu_house.npz", gap)
    assert [graph_matching.match(pairs, solver)[1] for solver in (spectral, rrwm)] == pytest.approx(published, abs=0.03)


@pytest.mark.parametrize("model", [gcn.GCN, gat.GAT])
def test_models_compile_whole_and_once_for_all_patterns(model):
    torch.compiler.reset()
    graphs, model = [], model(12, 3).eval()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for nnz in (50, 50, 70, 90, 33):
        A, x = sparsa.random((20, 20), nnz=nnz), sparsa.random((20, 12), nnz=nnz + 3)
        outs = compiled(A, x), model(A, x)
        torch.testing.assert_close(
            *((out, torch.autograd.grad(out.square().sum(), list(model.parameters()))) for out in outs)
        )
    assert len(graphs) == 2  # one for the first sizes, and one for any others
