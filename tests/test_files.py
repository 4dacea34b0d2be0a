import gzip
import io
import os
import tempfile
import threading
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
        ("a.mtx", BANNER.replace("real", "integer") + "2 2 2\n1 1 1e+05\n2 2 1e-1\n", "line 4.*'1e-1'.*integer"),
        ("a.mtx", BANNER.replace("real", "integer") + "2 2 1\n1 1 1.00000000000000000001\n", "line 3.*integer"),
        ("a.mtx", BANNER.replace("real", "integer") + "2 2 1\n1 1 1e19\n", "line 3.*64 bits"),
        ("a.mtx", BANNER.replace("real", "pattern") + "2 2 2\n1 1 1\n2 2 7\n", "line 4.*no values but 1"),
        ("a.tns", "3 2\n2 2 2\n1 1 1 2.0\n", "line 3.*cut short"),
        ("a.tns", "3\n2 2 2\n# entries\n1 1 3 2.0\n", "line 4.*end at 2"),
        ("a.tns", "3\n2 2\n1 1 1 2.0\n", "line 1.*expected indices"),
        ("a.tns", "2 0\n4 6\n", "empty matrix or a vector"),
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


def _read_text(text, format):
    return sparsa.read(io.StringIO(text), format=format)


@pytest.mark.parametrize("format", ["mtx", "tns", "mtx.gz", "tns.gz", "npz"])
def test_a_file_of_ours_is_refused_wherever_it_is_cut(format):
    sparsa.write(file := io.BytesIO(), sparsa.from_coo([[0, 11, 2], [0, 1, 10]], [1.5, 20, 3.375]), format=format)
    whole = file.getvalue()
    past_the_mark = whole.index(b"{") + 1 if format in ("mtx", "tns") else 2
    for length in range(len(whole)):
        with pytest.raises(ValueError, match="cut short" if length >= past_the_mark else None):
            sparsa.read(io.BytesIO(whole[:length]), format=format)


@pytest.mark.parametrize("format", ["mtx", "tns"])
def test_an_open_last_line_is_refused_only_in_files_of_ours(format):
    lines = (Path(__file__).parent / "saved" / f"version1.{format}").read_text().splitlines()
    with pytest.raises(ValueError, match="cut short"):
        _read_text("\n".join(lines), format)
    assert _read_text("\n".join(line for line in lines if "sparsa" not in line), format).values.tolist() == [1, 0, 2, 3]


def test_whole_numbers_in_any_spelling_are_exact():
    text = BANNER.replace("real", "integer") + f"1e+05 2 4\n1e+05 1 1e+05\n1 2.0 3.0\n2 1 {2**53 + 1}\n2 2 -1.2D1\n"
    A = _read_text(text, "mtx")
    assert (A.shape, A.dtype, A.values.tolist()) == ((100000, 2), torch.int64, [100000, 3, 2**53 + 1, -12])
    assert A.indices.tolist() == [[99999, 0, 1, 1], [0, 1, 0, 1]]
    np.savetxt(file := io.StringIO(), [[1, 2, 0.5], [2, 1, 4]])
    assert _read_text(file.getvalue(), "tns").to_dense().tolist() == [[0, 0.5], [4, 0]]


def test_a_pattern_may_list_values_of_one():
    text = "%%MatrixMarket matrix coordinate pattern symmetric\n2 2 2\n1 1 1\n2 1 1.0\n"
    assert _read_text(text, "mtx").to_dense().tolist() == [[1, 1], [1, 0]]


@pytest.mark.parametrize("shape", [(5,), (5, 4), (5, 4, 3), (2, 2, 2, 9)])
@pytest.mark.parametrize("count", ["", " 2"])
def test_a_tns_header_gives_the_shape(shape, count):
    order = len(shape)
    text = f"# by ParTI\n{order}{count}\n\n{' '.join(map(str, shape))}\n{'2 ' * order}7\n{'1 ' * order}8"
    A = _read_text(text, "tns")
    assert (A.shape, A.indices.tolist(), A.values.tolist()) == (shape, [[1, 0]] * order, [7, 8])


@pytest.mark.parametrize("text", ["2 1\n4 6\n", "2 1\n4 6\n1 0\n"])
def test_the_entries_of_a_vector_are_no_header(text):
    assert _read_text(text, "tns").to_dense().tolist() == [0, 1, 0, 6]


@pytest.mark.parametrize("layout", ["csr", "csc", "bsr"])
def test_spare_room_in_compressed_arrays_is_skipped(tmp_path, layout):
    data = np.arange(1.0, 6).reshape(-1, *(1, 1) * (layout == "bsr"))
    arrays = {"indptr": [0, 1, 3], "indices": [0, 0, 1, 99, -1], "data": data}
    np.savez(path := tmp_path / "a.npz", format=layout, shape=(2, 2), **arrays)
    assert np.array_equal(sparsa.read(path).to_dense(), scipy.sparse.load_npz(path).toarray())


@pytest.mark.parametrize(
    ("name", "opener", "mode"),
    [
        *((name, open, "b") for name in ("a.mtx", "a.tns.gz", "a.npz")),
        ("a.tns", open, "t"),
        *(("a.mtx.gz", gzip.open, mode) for mode in "bt"),
    ],
)
def test_open_files_work_and_stay_open(tmp_path, name, opener, mode):
    A = make(KINDS["repeats"])
    with opener(tmp_path / name, "w" + mode) as file:
        sparsa.write(file, A)
        assert not file.closed
    with opener(tmp_path / name, "r" + mode) as file:
        for B in (sparsa.read(file), sparsa.read(tmp_path / name)):
            assert torch.equal(B.indices, A.indices) and torch.equal(B.values, A.values)
        assert not file.closed


def test_a_file_with_no_telling_name_needs_a_format(tmp_path):
    with tempfile.NamedTemporaryFile("w+", dir=tmp_path) as file:
        with pytest.raises(ValueError, match="format="):
            sparsa.write(file, sparsa.eye(2))
        with pytest.raises(ValueError, match="binary mode"):
            sparsa.write(file, sparsa.eye(2), format="npz")
        sparsa.write(file, sparsa.eye(2), format=".MTX")
        file.flush()
        assert sparsa.read(file.name, format="mtx").to_dense().tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match="unknown format 'csv'"):
        sparsa.read(io.BytesIO(), format="csv")
    with pytest.raises(TypeError, match="BytesIO"):
        sparsa.read(b"1 1 1", format="tns")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("name", ["a.mtx", "a.npz"])
def test_a_pipe_is_written_to_and_not_replaced(tmp_path, name):
    os.mkfifo(path := tmp_path / name)
    threading.Thread(target=sparsa.write, args=(path, sparsa.eye(2)), daemon=True).start()
    assert sparsa.read(path).nnz == 2 and path.is_fifo()


def test_a_refused_write_names_the_callers_path(tmp_path):
    sparsa.write(locked := tmp_path / "a.mtx", sparsa.eye(2))
    locked.chmod(0o444)
    (folder := tmp_path / "folder.mtx").mkdir()
    for path, error in ((locked, PermissionError), (tmp_path / "no" / "a.npz", FileNotFoundError), (folder, OSError)):
        with pytest.raises(error) as caught:
            sparsa.write(path, sparsa.eye(3))
        assert caught.value.filename == str(path) and "partial" not in str(caught.value)
    assert sparsa.read(locked).nnz == 2 and len(os.listdir(tmp_path)) == 2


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
