"""What the log says after the last step."""

import json


def test_the_flavor_auto_is_offered_the_export_of_its_own_family(jobs, tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 67, "vocab_size": 259, "sliding_window": 8}  # a Llama cannot have a window
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", **sizes}))
    auto = {"model.flavor": "auto", "model.hf_assets_path": tmp_path}
    job = jobs.run(auto | {"checkpoint.enable": True, "training.steps": 1})
    assert f"torchtitan export {job.dump}" in job.output
