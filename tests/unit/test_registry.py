import pytest

from torchtitan.errors import UserError
from torchtitan.utils.plugins import Registry


def test_an_unknown_name_gets_the_choices_and_the_nearest_one():
    optimizers = Registry("optimizer", {"AdamW": 1})
    optimizers.register("Signum", 2)
    assert optimizers.lookup("Signum", "optimizer.name") == 2
    with pytest.raises(UserError, match=r"optimizer.name takes AdamW, Signum, not 'signun'. Did you mean Signum\?"):
        optimizers.lookup("signun", "optimizer.name")


@pytest.mark.parametrize("name", ["built_in", "registered", "alias"])
def test_a_name_that_is_taken_is_refused(name):
    optimizers = Registry("optimizer", {"built_in": 1}, reserved=["alias"])
    optimizers.register("registered", 2)
    with pytest.raises(UserError, match=f"There is an optimizer named {name} already"):
        optimizers.register(name, 3)


def test_a_built_in_entry_can_be_replaced_only_once():
    models = Registry("model", {"llama": 1})
    assert models.is_built_in("llama")
    models.register("llama", 2, may_replace_built_in=True)
    assert models["llama"] == 2
    assert not models.is_built_in("llama")
    with pytest.raises(UserError, match="There is a model named llama already"):
        models.register("llama", 3, may_replace_built_in=True)
