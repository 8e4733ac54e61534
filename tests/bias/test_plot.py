import sys

import pytest
import torch

from attn import bias


def test_plot_draws_the_first_head():
    figures = pytest.importorskip("matplotlib.figure")
    combined = bias.LowerTriangularMask() + bias.ALiBi(torch.tensor([1.0, 5.0]))
    ax = bias.plot(combined, (1, 2, 2, 2), ax=figures.Figure().subplots())
    assert ax.get_title() == "LowerTriangularMask + ALiBi"
    assert ax.images[0].get_array().tolist() == [[0, None], [-1, 0]]
    ax = bias.plot(torch.tensor([False, True]), (1, 2), ax=figures.Figure().subplots())
    assert ax.images[0].get_array().tolist() == [[None, 0]]


def test_without_matplotlib_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        bias.plot(bias.LowerTriangularMask(), (2, 2))
