"""Megatron-LM's `args` that do not change what a GPT model computes, from release 2.0 to megatron-core 0.21.

It also has those of Megatron-Bridge's models. A glob stands only for a group that holds nothing else.
"""

from __future__ import annotations

from megatron_lite.convert.allow_list import Names

_HARMLESS = (
    # The sizes and options of a feature whose own switch is refused, so that they are idle.
    Names("""
    mamba_* *_mamba_mem_eff_path gdn_* gdp_* dsa_* csa_* mhc_* mtp_* mup_* yarn_* retro_* wide_residual_*
    moe_shortcut_* linear_*_dim linear_num_*_heads linear_cp_* relative_attention_* output_projection_*
    use_fused_mla_* mla_* hybrid_*_ratio
    attention_latent_norm_epsilon beta_fast beta_slow cache_mla_latents experimental_attention_variant_loss_scale_func
    freeze_base_for_mtp freeze_base_model_for_mtp hash_moe_vocab_size keep_mtp_in_bf16 kv_lora_rank
    linear_attention_freq moe_pad_expert_input_to_capacity moe_router_num_groups moe_router_qb_num_bins
    moe_router_quantile_balancing_ema moe_router_quantile_balancing_estimation_scope moe_token_drop_policy
    moe_use_norm_before_up_proj mrope_section mscale mscale_all_dim original_max_position_embeddings q_lora_rank
    qk_head_dim qk_pos_emb_head_dim residual_stream_recompute_num_layers rmsnorm_impl rope_type rotary_scaling_factor
    use_fused_mhc v_head_dim
    """),
    # Other models and uses: BERT, vision, retrieval, distillation, reinforcement learning and serving.
    Names("""
    bert_* biencoder_* dino_* ict_* img_* indexer_* retriever_* vision_* export_* rl_* grpo_* langrl_* logits_load_*
    logits_save_* inference_* finetune_*
    classes_fraction coordinator_host disable_chunked_prefill disagg_kv_transport_backend embedding_path
    enable_chunked_prefill faiss_use_gpu force_system_message head_lr_mult host image_tag_type iter_per_epoch
    kv_cache_management_mode mask_factor mask_type max_tokens_to_oom modelopt_enabled num_channels num_classes
    num_speculative_tokens offset_sampling_seed_by_dp_rank output_bert_embeddings patch_dim perform_rl_step
    qad_train_target query_in_block_prob refit_method report_topk_accuracies static_kv_memory_pointers
    swin_backbone_type teacher_model_config use_legacy_static_engine use_one_sent_docs
    """),
    # Data and tokenizers.
    Names("""
    *data_path *cache_path *_dir dataloader_* fim_* sft_* tokenizer_* tiktoken_* null_tokenizer_* varlen_* data_*
    allow_ambiguous_pad_tokens chat_template create_attention_mask_in_dataloader decoder_seq_length encoder_seq_length
    eod_mask_loss legacy_tokenizer mask_prob merge_file mid_level_dataset_surplus mmap_bin_files mmap_warmup mock_data
    num_dataset_builder_threads num_workers pad_vocab_size padded_vocab_size per_dataset_sequences_path
    per_split_data_args_path phase_transition_iterations renormalize_blend_weights reset_attention_mask
    reset_position_ids sample_rate seq_length sft short_seq_prob special_tokens split trust_remote_code use_gigatoken
    use_varlen_dataset vocab_extra_ids vocab_file vocab_size
    """),
    # The optimizer, the schedule, initialisation, losses and progress.
    Names("""
    adam_* lion_* muon_* lr_* loss_scale* optimizer* *weight_decay* step_lr_* decoupled_* main_*_dtype exp_avg_*
    qk_clip* *init_method* *_dropout *_loss_coeff consumed_* train_* eval_* exit_* do_* *_batch_size
    accumulate_allreduce_grads_in_fp32 allow_transformer_engine apply_wd_to_qk_layernorm calculate_per_token_loss
    clip_grad cross_entropy_mxfp8_grad curr_iteration decrease_batch_size_if_needed embedding_min_norm
    empty_unused_memory_level freeze_all_layers full_validation grad_reduce_in_bf16 hysteresis initial_loss_scale
    iteration iterations_to_skip lr max_steps min_loss_scale min_lr model_type moe_input_jitter_eps
    moe_router_bias_update_rate moe_router_skip_muon moe_upcycling_granularity moe_use_upcycling
    multiple_validation_sets num_floating_point_operations_so_far override_lr_scheduler override_opt_param_scheduler
    pin_cpu_grads rank reuse_grad_buf_for_mxfp8_param_ag seed sgd_momentum skip_sync_grad_norm_across_mp skip_train
    skipped_train_samples start_eval_at_iter step_batch_size_schedule te_rng_tracker to_test
    use_checkpoint_lr_scheduler use_checkpoint_opt_param_scheduler use_layer_wise_distributed_optimizer
    validation_set_names warmup wd_incr_steps world_size wsd_decay_steps
    """),
    # The layout, and communication.
    Names("""
    *_parallel_size *_world_size ddp_* fsdp_* megatron_fsdp_* gtp_* tp_comm_* overlap_* distributed_* pipeline_*
    *_pipeline_num_layers num_layers_in_*_stage account_for_*_split *_sharding_strategy *_shards nccl_* moe_hybridep_*
    moe_ncclep_* moe_flex_dispatcher_* moe_paged_stash*
    DDP_impl align_grad_reduce align_param_gather attention_cp_layout autocast_dtype batch_p2p_comm batch_p2p_sync
    bf16 cp_comm_type create_all_gather_group create_separate_param_all_gather_groups cross_entropy_fusion_impl
    deallocate_pipeline_outputs defer_embedding_wgrad_compute delay_grad_reduce delay_param_gather delay_wgrad_compute
    deterministic_mode disable_jit_fuser disable_symmetric_registration dynamic_context_parallel enable_autocast
    enable_full_sharding_in_hsdp ep_overlap_early_attn_memory_release expert_gtp_weight_remat_size
    expert_num_distributed_optimizer_instances external_gpu_device_mapping fake_process_group
    finalize_model_grads_func fp16 grad_scale_func grad_sync_func hfsdp_param_gather_overlap
    hierarchical_context_parallel_sizes high_priority_a2a_comm_stream high_priority_stream_groups
    hybrid_context_parallel keep_fp8_transpose_cache keep_fp8_transpose_cache_when_using_custom_fsdp
    layer_wise_param_layout lazy_mpu_init local_rank max_seq_length_per_sample max_seqlen_per_dp_cp_rank
    microbatch_group_size_per_vp_stage moe_deepep_num_sms moe_dispatch_fwd_dtype moe_enable_deepep moe_extended_tp
    moe_grad_scale_func moe_token_dispatcher_type no_sync_func num_distributed_optimizer_instances
    num_layers_per_virtual_pipeline_stage num_microbatches_with_partial_activation_checkpoints
    num_virtual_stages_per_pipeline_rank pad_packed_seq_alignment parallel_output param_sync_func params_dtype
    perform_initialization scatter_embedding_sequence_parallel scatter_gather_tensors_in_pipeline
    sequence_packing_scheduler sequence_parallel sharp_enabled_group standalone_embedding_stage
    suggested_communication_unit_size torch_fsdp2_reshard_after_forward use_contiguous_buffers_in_local_ddp
    use_cpu_initialization use_custom_fsdp use_distributed_optimizer use_gloo_process_groups
    use_layer_wise_param_layout use_megatron_fsdp use_ring_exchange_p2p use_sharp use_te_rng_tracker use_torch_fsdp2
    use_tp_pp_dp_mapping variable_seq_lengths wgrad_deferral_limit
    """),
    # Precision, kernels and memory.
    Names("""
    *_fusion *cuda_graph* fp4* fp8* recompute_* cpu_offloading* fine_grained_* batch_invariant_* kitchen_*
    activation_func_fp8_input_store activation_offload_fraction activations_checkpoint_method
    activations_checkpoint_num_layers apply_query_key_layer_scaling attention_backend attention_softmax_in_fp32
    batch_size checkpoint_activations checkpoint_num_layers clone_scatter_output_in_embedding
    delta_offload_bytes_across_pp_ranks dense_grouped_gemm deprecated_use_mcore_models
    disable_bf16_reduced_precision_matmul disable_parameter_transpose_cache distribute_checkpointed_activations
    distribute_saved_activations dump_param_to_param_group_map enable_experimental enable_gloo_process_groups
    first_last_layers_bf16 flash_attention_version flash_decode fp16_lm_cross_entropy fp32_allreduce
    fp32_residual_connection fused_residual_rmsnorm fused_single_qkv_rope generation_config
    hetereogenous_dist_checkpoint init_model_with_meta_device kd_config make_vocab_size_divisible_by
    memory_efficient_layer_norm min_offloaded_tensor_size mlp_chunks_for_prefill mlp_chunks_for_training
    moe_combine_bwd_dtype moe_enable_routing_replay moe_ep_invariant_combine moe_grouped_gemm moe_layer_recompute
    moe_megakernel_backend moe_megakernel_backend_config moe_permute_fusion_into_hybridep moe_router_dtype
    moe_router_padding_for_fp8 moe_router_padding_for_quantization moe_shared_expert_overlap moe_single_grouped_bias
    moe_single_grouped_weight moe_training_matches_inference moe_use_grouped_tensor moe_use_legacy_grouped_gemm
    moe_virtual_expert_load_balance no_persist_layer_norm num_layers_at_end_in_bf16 num_layers_at_start_in_bf16
    num_moe_experts offload_modules onnx_safe persist_layer_norm pin_cpu_params post_wrap_hooks pre_wrap_hooks
    quant_recipe restore_modelopt_state should_pad_vocab symmetric_ar_type te_precision_config_file teacher
    tp_only_amax_red transformer_impl triton_autotune_block_sizes use_arbitrary_attention_mask use_flash_attn
    use_fused_weighted_squared_relu use_grouped_gemm_for_dense_mlp use_grouped_gemm_for_shared_expert
    use_inference_optimized_layers use_kitchen use_kitchen_attention use_precision_aware_optimizer
    use_torch_optimizer_for_cpu_offload use_transformer_engine_full_layer_spec use_transformer_engine_op_fuser
    yaml_cfg
    """),
    # Checkpoints, logs and fault handling.
    Names("""
    log_* *_interval tensorboard_* wandb_* one_logger_* otel_* app_tag_* timing_* *straggler* flight_recorder_*
    profile* pytorch_profiler_* record_* inprocess_* check_* error_injection_* manual_gc* moe_routing_trace_* ckpt_*
    dist_ckpt_* async_* non_persistent_* replication* save* load* no_save_* no_load_* *_deprecated _*
    adlr_autoresume auto_detect_ckpt_format barrier_with_L1_time calc_ft_timeouts
    distrib_optim_fully_reshardable_mem_efficient enable_ft_package enable_msc enable_one_logger
    extra_checkpoint_metadata fault_injector filter_warnings finetune ft_num_warmup_iters fully_parallel_load
    fully_parallel_save hf_model_id hf_model_revision logging_level logit_dtype memory_keys memory_snapshot_path
    modules_to_filter moe_per_layer_logging most_recent_k nvtx_ranges override_ckpt_iteration pretrained_checkpoint
    rerun_mode result_rejected_tracker_filename run_workload_inspector_server runtime_time_unit
    set_level_for_all_loggers spiky_loss_factor stream_ckpt_dequant strict_fsdp_dtensor_load tensor_metrics test_mode
    throughput_window_size timers use_checkpoint_args use_dist_ckpt use_mp_args_from_checkpoint_args use_nsys_profiler
    use_persistent_ckpt_worker use_pytorch_profiler use_tokenizer_model_from_checkpoint_args verify_integrity
    """),
)


def is_harmless(name: str) -> bool:
    return any(name in names for names in _HARMLESS)
