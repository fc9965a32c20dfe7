import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.config.manager import load_config
from torchtitan.config.parsing import as_step_list, step_range
from torchtitan.config.render import to_toml
from torchtitan.errors import UserError


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 9), st.sampled_from(["-", " - "]), st.booleans())))
def test_every_spelling_of_a_list_names_the_same_steps(spans):
    items = [f"{first}{dash}{first + more}" if more or as_range else first for first, more, dash, as_range in spans]
    plain = as_step_list(items)
    assert plain == as_step_list(", ".join(map(str, items))) == as_step_list(plain)
    expected = {first + offset for first, more, *_ in spans for offset in range(more + 1)}
    assert {step for item in plain for step in step_range(item)} == expected


@given(st.text("0123456789-, .e_\N{EN DASH}\N{ARABIC-INDIC DIGIT THREE}", max_size=6))
def test_any_text_is_refused_or_keeps_its_numbers(text):
    try:
        plain = as_step_list(text)
    except ValueError as error:
        assert "takes steps from 1 on" in str(error)
    else:
        assert set(text) <= set("0123456789-, ") and all(step_range(item) for item in plain)
        assert set(map(int, re.findall(r"\d+", text))) == set(map(int, re.findall(r"\d+", " ".join(plain))))


@pytest.mark.parametrize("value", ['[7, "1200-1500"]', '"7, 1200-1500"', '["7-7", "1200 - 1500"]'])
def test_files_and_flags_agree_and_a_written_config_reads_back(tmp_path, value):
    path = tmp_path / "job.toml"
    path.write_text(f"training.skip_steps = {value}")
    path.write_text(to_toml(load_config([f"--job.config_file={path}"])))
    for flags in ([f"--job.config_file={path}"], ["--training.skip_steps", "7,1200-1500"]):
        assert load_config(flags).training.skip_steps == ["7", "1200-1500"]
    assert load_config([f"--job.config_file={path}", "--training.skip_steps", "None"]).training.skip_steps == []


@pytest.mark.parametrize("value", ["0", "-3", "1.5", "true", "[[1, 2]]", '"9-5"', '"5-"', '"1,200-1,500"', "{a = 1}"])
def test_an_invalid_step_is_refused(tmp_path, value):
    (tmp_path / "job.toml").write_text(f"training.skip_steps = {value}")
    with pytest.raises(UserError, match=r"job\.toml: training\.skip_steps"):
        load_config([f"--job.config_file={tmp_path}/job.toml"])
