import numpy as np
import pytest

from convpool.images.kernel_text import read_kernel

KERNEL = [[0, 0.5, 0], [1, -4, 1.25]]


@pytest.mark.parametrize(
    "text",
    [
        "0 0.5 0; 1 -4 1.25",
        "0,.5,0;1,-4,5/4;",
        "0 0,5 0; 1 −4 1,25",
        "[[0, 5e-1, 0], [+1, -4, 1.25]]",
        "[0 1/2 0; 1 -4 1.25]",
        "0 0.5 0\n1 -4 1.25",
    ],
)
def test_inline(text):
    assert read_kernel(text).tolist() == KERNEL


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "0 0.5 0\n1 -4 1.25",
        "0,0.5,0\r\n\r\n1,-4,1.25\r\n,,\r\n",
        "Noyau préféré 3;;\n0;0,5;0\n1;-4;1,25\n",
        "a\tb\tc\n0\t0,5\t0\n1\t-4\t1,25\n",
        '"0","0,5","0"\n"1","-4","1,25"\n',
        "# by savetxt\n0.0e+00 5.0E-01 0.0e+00\n1 -4 1.25  # centre\n",
        ",0,1,2\n0,0,0.5,0\n1,1,-4,1.25\n",
        ",0,0.5,0,\n,1,-4,1.25,\n",
        "[[ 0.    0.5   0.  ]\n [ 1.   -4.    1.25]]\n",
        "k = np.array([[0, 0.5, 0],\n  [1, -4, 1.25]])\n",
        "0 0.5 0; 1 -4 1.25\n",
        "Kernel 2\n```\n0,0.5,0\n1,(4),1.25\n```\n",
        "0 0.5 0;\n1 -4 1.25;\n",
    ],
)
def test_files(tmp_path, text, encoding):
    (tmp_path / "k.CSV").write_bytes(text.encode(encoding))
    assert read_kernel(str(tmp_path / "k.CSV")).tolist() == KERNEL


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3\n4 5\n", "row 2 has 2 numbers"),
        ("1 O 1\n1 2 1\n", "row 1: 'O' is not"),
        ("nan nan\n1 2\n", "'nan' is not"),
        ("#DIV/0!,1,2\n1,2,1\n", "'#DIV/0!' is not"),
        ("about 1,1,2\n1,2,1\n", "row"),
        ("1,,3\n", "an empty cell"),
        ("1/0 2\n", "'1/0' is not"),
        ("0,25\n0,50\n0,25\n", "one number or two"),
        ("0,1\n5,6\n7,8\n", "column numbers"),
        ("just a title\n", "no rows of numbers"),
    ],
)
def test_doubtful_files_are_refused(tmp_path, text, message):
    (tmp_path / "k.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_kernel(str(tmp_path / "k.txt"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["−1.5", "1 −1.5", "0,−1.5,0\n", "1 –1.5\n", "1\u00a0−1.5"])
def test_a_lone_minus_sign_is_not_taken_for_another_encoding(tmp_path, text, encoding):
    (tmp_path / "k.txt").write_bytes(text.encode(encoding))
    assert read_kernel(str(tmp_path / "k.txt")).min() == -1.5


def test_npy_files_are_never_unpickled(tmp_path):
    np.save(tmp_path / "k.npy", np.array(KERNEL, ">f4", order="F"))
    assert read_kernel(str(tmp_path / "k.npy")).tolist() == KERNEL
    np.save(tmp_path / "k.npy", np.array(KERNEL, object))
    with pytest.raises(ValueError, match="plain numbers"):
        read_kernel(str(tmp_path / "k.npy"))
