"""Every dense-Llama key of four versions of upstream torchtitan, as "section key=value ..." lines.

Values are upstream's defaults, except for a small model and a few values that a test checks.
"""

import tomli

_ALL = """
job dump_folder='./outputs' description='old'
profiling enable_profiling=false save_traces_folder='profile_traces' profile_freq=10 enable_memory_snapshot=false
profiling save_memory_snapshot_folder='memory_snapshot'
metrics log_freq=1 enable_tensorboard=false disable_color_printing=false save_tb_folder='tb' enable_wandb=false
model name='llama3' flavor='debugmodel'
optimizer name='AdamW' lr=8e-4 early_step_in_backward=false
training dataset='c4_test' seq_len=16 max_norm=1.0 steps=3 enable_cpu_offload=false gc_freq=50
training mixed_precision_param='bfloat16' mixed_precision_reduce='float32'
checkpoint folder='checkpoint' interval=500 export_dtype='float32' async_mode='disabled' keep_latest_k=0 load_step=-1
checkpoint create_seed_checkpoint=false
activation_checkpoint mode='selective' selective_ac_option='2'
comm init_timeout_seconds=300 train_timeout_seconds=100 trace_buf_size=20000
memory_estimation disable_fake_mode=false
"""
_FIRST_THREE = """
job print_args=true use_for_integration_test=true
model tokenizer_path='./tests/assets/test_tiktoken.model'
training compile=false seed=7 deterministic=false
checkpoint enable_checkpoint=true
float8 enable_fsdp_float8_all_gather=false precompute_float8_dynamic_scale_for_fsdp=false
memory_estimation enabled=false
"""
_DEGREES = "data_parallel_replicate_degree=1 data_parallel_shard_degree=-1 tensor_parallel_degree=1"
_DEGREES += " disable_loss_parallel=false"
_PIPELINE = "pipeline_parallel_degree=1 pipeline_parallel_schedule='1F1B' pipeline_parallel_schedule_csv=''"
_PIPELINE += " context_parallel_degree=1 context_parallel_rotate_method='allgather' enable_async_tensor_parallel=false"
_LAST_THREE = f"""
metrics save_for_all_ranks=false
model converters=[] print_after_conversion=false
optimizer eps=1e-8 implementation='fused'
lr_scheduler warmup_steps=2 decay_ratio=0.5 decay_type='linear'
parallelism {_DEGREES} {_PIPELINE} fsdp_reshard_after_forward='default'
checkpoint exclude_from_loading=[]
experimental custom_import='' custom_args_module=''
fault_tolerance enable=false replica_id=0 group_size=0 min_replica_size=1
"""
_FIRST_TWO = "training batch_size=4\nmodel norm_type='rmsnorm'\ncheckpoint model_weights_only=false\n"
_MIDDLE_TWO = """
lr_scheduler lr_min=0.1
parallelism pipeline_parallel_split_points=[] enable_compiled_autograd=false
float8 force_recompute_fp8_weight_in_bwd=false recipe_name='rowwise' filter_fqns=['output']
"""
_LAST_TWO = """
optimizer beta1=0.9 beta2=0.95 weight_decay=0.1
training local_batch_size=4 global_batch_size=-1 gc_debug=false
parallelism pipeline_parallel_microbatch_size=1 pipeline_parallel_layers_per_stage=4
checkpoint enable_first_step_checkpoint=false
"""
_JANUARY = f"""
metrics rank_0_only=true
optimizer fused=false
training warmup_steps=2 {_DEGREES}
experimental {_PIPELINE} pipeline_parallel_microbatches=2 pipeline_parallel_split_points='layers.4'
experimental enable_compiled_autograd=false
checkpoint interval_type='steps'
float8 enable_float8_linear=false scaling_type_input='dynamic' scaling_type_weight='dynamic'
float8 scaling_type_grad_output='dynamic'
"""
_V0_1_0 = """
checkpoint last_save_model_weights_only=false initial_load_model_weights_only=true
float8 emulate=false
mx use_fp8_dim1_cast_triton_kernel=true recipe_name='mxfp8' filter_fqns=[]
fault_tolerance sync_steps=5 should_quantize=false fragment_sync_delay=0 fragment_update_alpha=0.0
"""
_V0_2_2 = """
job print_config=true save_config_file='config.json' custom_config_module=''
profiling profiler_active=1 profiler_warmup=3
model hf_assets_path='./tests/assets/tokenizer'
lr_scheduler total_steps=3 min_lr_factor=0.1
training dtype='float32'
training.dataloader num_workers=0 persistent_workers=false pin_memory=false prefetch_factor=2
validation.dataloader num_workers=0 persistent_workers=false pin_memory=false prefetch_factor=2
validation enable=false dataset='c4_validation' local_batch_size=8 seq_len=2048 freq=10 steps=-1
parallelism pipeline_parallel_first_stage_less_layers=1 pipeline_parallel_last_stage_less_layers=1
parallelism context_parallel_load_balancer='headtail' module_fqns_per_model_part=[['tok_embeddings'],['output']]
parallelism expert_parallel_degree=1 expert_tensor_parallel_degree=1 expert_parallel_comm_backend='standard'
parallelism pipeline_parallel_expert_parallel_overlap=true
checkpoint enable=true initial_load_model_only=true initial_load_in_hf=false initial_load_in_hf_quantized=false
checkpoint last_save_model_only=true last_save_in_hf=false load_only=false enable_ft_dataloader_checkpoints=true
activation_checkpoint per_op_sac_force_recompute_mm_shapes_by_fqns=['moe.router.gate'] early_stop=false
activation_checkpoint memory_budget=0.5 visualize_memory_budget_pareto=false preserve_rng_state=true
activation_checkpoint determinism_check='default' debug=false
compile enable=false components=['model','loss'] backend='inductor'
quantize.linear.float8 enable_fsdp_float8_all_gather=false precompute_float8_dynamic_scale_for_fsdp=false
quantize.linear.float8 recipe_name='tensorwise' filter_fqns=[] emulate=false
quantize.linear.mx mxfp8_dim1_cast_kernel_choice='triton' recipe_name='mxfp8_cublas' filter_fqns=['output']
quantize.grouped_mm float8.fqns=[] mx.fqns=[] mx.recipe_name='mxfp8'
comm save_traces_folder='comm_traces' save_traces_file_prefix='rank_' mode='default'
debug seed=7 deterministic=false deterministic_warn_only=false moe_force_load_balance=false
memory_estimation enable=false
fault_tolerance process_group='gloo' process_group_timeout_ms=10000
"""
VERSIONS = {
    "January 2025": _ALL + _FIRST_THREE + _FIRST_TWO + _JANUARY,
    "March 2025": _ALL
    + _FIRST_THREE
    + _FIRST_TWO
    + _MIDDLE_TWO
    + _LAST_THREE
    + "parallelism pipeline_parallel_microbatches=2",
    "v0.1.0": _ALL + _FIRST_THREE + _MIDDLE_TWO + _LAST_THREE + _LAST_TWO + _V0_1_0,
    "v0.2.2": _ALL + _LAST_THREE + _LAST_TWO + _V0_2_2,
}


def _sections(version):
    sections = {}
    for section, *pairs in filter(None, map(str.split, VERSIONS[version].splitlines())):
        sections.setdefault(section, []).extend(pairs)
    return sections


def as_toml(version):
    return "".join(f"[{section}]\n" + "\n".join(pairs) + "\n" for section, pairs in _sections(version).items())


def as_values(version):
    pairs = ((section, *pair.split("=")) for section, own in _sections(version).items() for pair in own)
    return {f"{section}.{key}": tomli.loads(f"v = {value}")["v"] for section, key, value in pairs}
