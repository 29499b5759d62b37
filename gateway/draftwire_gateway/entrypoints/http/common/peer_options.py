"""Options of other servers and APIs that change an answer, so that ignoring one would be wrong.

A request that lacks such a field refuses it, unless its value is null or asks for nothing.
"""

_NEUTRAL_BY_NAMES: dict[str, tuple[object, ...]] = {
    # These belong to one of our APIs, and reach another by mistake.
    "max_tokens max_completion_tokens max_output_tokens prompt input messages system": (),
    "instructions reasoning reasoning_effort thinking thinking_token_budget output_config": (),
    "output_format text audio moderation previous_response_id conversation": (),
    "stop_sequences tools functions": ([],),
    "tool_choice function_call": ("none",),
    "chat_template_kwargs": ({},),
    "top_logprobs": (0,),
    "logprobs echo continue_final_message store background": (False,),
    "parallel_tool_calls add_generation_prompt include_reasoning": (True,),
    "suffix": ("",),
    "modalities": (["text"],),
    # These are vLLM's.
    "best_of length_penalty stream_interval": (1,),
    "use_beam_search early_stopping watermarking enable_response_messages": (False,),
    "return_token_offsets return_prompt_text": (False,),
    "spaces_between_special_tokens": (True,),
    "truncation_side": ("left",),
    "documents logits_processors logprob_token_ids": ([],),
    "chat_template prompt_embeds repetition_detection previous_input_messages": (),
    "structural_tag guided_whitespace_pattern": (),
    "vllm_xargs kv_transfer_params": ({},),
    # These are SGLang's.
    "regex ebnf json_schema sampling_params sampling_seed stop_regex lora_path": (),
    "custom_logit_processor custom_params max_new_tokens min_new_tokens": (),
    "no_stop_trim return_hidden_states return_logprob": (False,),
    "separate_reasoning": (True,),
    # These are llama.cpp's and Ollama's.
    "typical_p typ_p tfs_z repeat_penalty": (1,),
    "mirostat dry_multiplier xtc_probability dynatemp_range n_probs min_keep n_indent": (0,),
    "top_n_sigma adaptive_target n_predict num_predict reasoning_budget": (-1,),
    "mirostat_tau mirostat_eta dry_base dry_allowed_length dry_penalty_last_n": (),
    "dry_sequence_breakers xtc_threshold dynatemp_exponent repeat_last_n penalize_nl": (),
    "adaptive_decay samplers grammar lora format options think": (),
    "cache_prompt": (True,),
    # These are transformers', TGI's and hosted services'.
    "num_beams num_return_sequences guidance_scale typical tfs encoder_repetition_penalty": (1,),
    "top_a epsilon_cutoff eta_cutoff no_repeat_ngram_size penalty_alpha smoothing_factor": (0,),
    "do_sample max_length min_length bad_words_ids suppress_tokens sequence_bias stop_strings": (),
    "enable_thinking thinking_budget random_seed banned_strings": (),
}
PEER_OPTIONS = {
    name: values for names, values in _NEUTRAL_BY_NAMES.items() for name in names.split()
}
