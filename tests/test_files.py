import gzip
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from support import DTYPES, KINDS, Kind, dense, make

import sparsa

BANNER = "%%MatrixMarket matrix coordinate real general\n"


@pytest.mark.parametrize("suffix", [".mtx", ".mtx.gz", ".tns", ".tns.gz", ".npz"])
def test_round_trips_are_exact(tmp_path, suffix):
    tensors = [*map(make, KINDS.values()), *(make(KINDS["repeats"], dtype) for dtype in DTYPES), make(Kind((0, 3)))]
    tensors.append(
        sparsa.from_coo(
            [[10**12 - 1, 0, 1, 2], [0, 0, 0, 0]], torch.tensor([np.inf, np.nan, -0.0, 1e-320], dtype=torch.float64)
        )
    )
    for A in (A for A in tensors if A.ndim == 2 or ".mtx" not in suffix):
        sparsa.write(tmp_path / f"a{suffix}", A)
        B = sparsa.read(tmp_path / f"a{suffix}")
        assert (B.shape, B.dense_dim, B.blocksize) == (A.shape, A.dense_dim, A.blocksize)
        sparsa.testing.assert_close(B, A, rtol=0, atol=0, equal_nan=True)
        assert A.blocksize or A.dense_dim or torch.equal(A.indices, B.indices)
    assert os.listdir(tmp_path) == [f"a{suffix}"]


@pytest.mark.parametrize("name", ["version1.mtx", "version1.tns", "version1.npz"])
def test_files_of_version_1_keep_opening(name):
    A = sparsa.read(Path(__file__).parent / "saved" / name)
    assert (A.dtype, A.blocksize, A.to_dense().tolist()) == (
        torch.float32,
        (1, 2),
        [[1, 0, 0, 0], [0, 0, 2, 3], [0, 0, 0, 0]],
    )


def test_scipy_reads_our_files_and_we_read_its(tmp_path):
    A = make(KINDS["repeats"])
    for name, read in (("a.mtx", scipy.io.mmread), ("a.npz", scipy.sparse.load_npz)):
        sparsa.write(tmp_path / name, A)
        assert np.allclose(read(tmp_path / name).toarray(), dense(A))
    for layout in ("csr", "csc", "bsr", "coo", "dia"):
        scipy.sparse.save_npz(tmp_path / "b.npz", A.to_scipy().asformat(layout))
        assert np.allclose(dense(sparsa.read(tmp_path / "b.npz")), dense(A))


def test_a_failed_write_leaves_the_old_file(tmp_path):
    sparsa.write(path := tmp_path / "a.mtx", sparsa.eye(2))
    with pytest.raises(ValueError, match="one matrix"):
        sparsa.write(path, make(KINDS["ragged"]))
    assert os.listdir(tmp_path) == ["a.mtx"] and sparsa.read(path).nnz == 2


@pytest.mark.parametrize(
    "text",
    [
        BANNER + "2 2 2\n1 1 1.5D+03\n2 2 2.5\n",
        BANNER + "2 2 2\n1 1 +1500\n% between\n\n 2\t2 2.5 ",
        "\ufeff" + BANNER.upper() + "2 2 2\r\n1 1 1500\r\n2 2 2.5\r\n",
        "%%MatrixMarket matrix array real symmetric\n2 2\n1500\n0\n2.5\n",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    (tmp_path / "a.mtx").write_bytes(text.encode())
    assert sparsa.read(tmp_path / "a.mtx").to_dense().tolist() == [[1500, 0], [0, 2.5]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.mtx", BANNER + "2 2 1\n1 1 2,5\n", "line 3.*comma"),
        ("a.mtx", BANNER + "2 2 1\n1 1 2 3\n", "line 3.*3 columns"),
        ("a.mtx", BANNER + "2 2 1\n0 0 2\n", "line 3.*start at 1"),
        ("a.mtx", BANNER + "2 2 1\n1 1 2\n2 2 2\n", "line 4.*more entries"),
        ("a.mtx", BANNER + f"2 2 {10**15}\n1 1 2\n", "ends after 1 entries"),
        ("a.mtx", BANNER.replace("coordinate", "array") + f"{10**9} {10**9}\n1\n", "ends after 1 entries"),
        ("a.mtx", BANNER.replace("real", "integer") + "2 2 1\n1 1 2.5\n", "line 3.*integer"),
        ("a.mtx", BANNER.replace("general", "symmetric") + "2 2 2\n1 2 1\n2 1 1\n", "one triangle"),
        ("a.mtx", "", "line 1.*banner"),
        ("a.tns", "1 1 1 2.0\n1 1 2.0\n", "line 2.*4 columns"),
        ("a.npz", "text", "zip"),
        ("a.mtx.gz", "text", "gzip"),
        ("a.csv", "", "must end in"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        sparsa.read(tmp_path / name)


def test_truncated_archives_are_refused(tmp_path):
    (tmp_path / "a.mtx.gz").write_bytes(gzip.compress((BANNER + "2 2 1\n1 1 2\n").encode())[:-12])
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("format.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    for name, message in (("a.mtx.gz", "ended before"), ("a.npz", "more than the file holds")):
        with pytest.raises(ValueError, match=message):
            sparsa.read(tmp_path / name)


def test_valid_files_and_real_matrices_agree_with_scipy(data):
    for path in (*data.glob("mtx-format/valid/**/*.mtx"), *data.glob("matrices/*")):
        assert (sparsa.read(path).to_scipy() != scipy.sparse.csr_array(scipy.io.mmread(path))).nnz == 0, path


def test_invalid_files_name_the_line(data):
    for path in data.glob("mtx-format/invalid/*"):
        with pytest.raises(ValueError, match=r"line \d+: "):
            sparsa.read(path)


def test_permissive_files_read(data):
    for path in data.glob("mtx-format/permissive/*"):
        x = sparsa.read(path).to_dense()
        assert torch.equal(x, torch.eye(3).double()) if "eye3" in path.name else x.count_nonzero() > 0


def test_files_as_typed(data):
    refused = {
        "decimal_comma": r"line \d+.*comma",
        "fraction_in_integer_file": r"line \d+.*integer",
        "extra_column": r"line \d+.*columns",
        "symmetric_with_both_triangles": "one triangle",
        "zero_based": "start at 1",
    }
    for path in data.glob("mtx-format/as-typed/*"):
        if path.stem in refused:
            with pytest.raises(ValueError, match=refused[path.stem]):
                sparsa.read(path)
        else:
            assert sparsa.read(path).to_dense().tolist() == [[1500, 0], [0, 2.5]], path


def test_real_tensors(data):
    for path in data.glob("tensors/*"):
        T, table = sparsa.read(path), np.loadtxt(path)
        assert np.array_equal(T.indices.T + 1, table[:, :-1]) and np.array_equal(T.values, table[:, -1])
