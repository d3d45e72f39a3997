import importlib
import sys

import pytest


@pytest.mark.parametrize("extra", ["sb3", "torchrl"])
def test_a_trainers_module_names_the_extra_that_it_needs(monkeypatch, extra):
    module = f"advantaged.client.{extra}"
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf'torch.*pip install "\.\[{extra}\]"'):
        importlib.import_module(module)
