# Where a type needs more than the general rules, or is published unlike its defaults. The fields
# are those of `Recipe`. A text model is 64 wide and a tower 32, each with four heads.

# Images of any size, mostly with M-RoPE
qwen2_5_vl: &qwen
  placeholder: <vision_start>{}<vision_end>
  text: &mrope {rope_parameters: &rope {rope_type: default, rope_theta: 100.0, mrope_section: [2, 3, 3]}}
qwen2_vl: {<<: *qwen, vision: {hidden_size: 64}}
qwen3_vl: *qwen
qwen3_vl_moe: &qwen3 {<<: *qwen, like: qwen3_vl}
qwen3_5: &qwen3_5
  <<: *qwen
  text: &partial {rope_parameters: {<<: *rope, mrope_section: [2, 1, 1], partial_rotary_factor: 0.5}}
qwen3_5_moe: *qwen3_5
# With few heads, the indexer's scores often tie at 0, and `transformers` then takes any of them.
qwen4: &qwen4
  <<: *qwen
  text: {<<: *mrope, indexer_n_heads: 32, indexer_kv_heads: 1, indexer_head_dim: 16, indexer_budget: 32, indexer_compress_ratio: 4}
qwen4_moe: *qwen4
qwen4_exp: *qwen4
qwen2_5_omni_thinker: &omni {<<: *qwen, like: qwen2_5_omni, config: {vision_start_token_id: <vision_start>}}
qwen3_omni_moe_thinker: {<<: *omni, like: qwen3_omni_moe}
cosmos3_edge: *qwen
cosmos3_omni: *qwen3
paddleocr_vl: *qwen
cohere_compass:
  placeholder: <|VISION_START|>{}<|VISION_END|>
  roles: {image_token: <|IMAGE_PAD|>, vision_start_token: <|VISION_START|>}
  text: {rope_parameters: {full_attention: *rope}}
glm4v: &glm {placeholder: &marked "<image_start>{}<image_end>", like: glm4v, text: *partial}
glm4v_moe: *glm
glm46v: &glm46 {<<: *glm, like: glm46v}
glm_ocr: {<<: *glm46, text: {<<: *mrope, head_dim: 16}}
glmga: {<<: *glm46, classes: {image_processor: GlmgaImageProcessor}}
glm5_next: {placeholder: *marked}
ernie4_5_vl_moe:
  placeholder: *marked
  text: {rope_parameters: {<<: *rope, mrope_section: [3, 3, 2]}, moe_intermediate_size: [40, 24]}
  videos: {draw_on_frames: false}
hunyuan_vl: {placeholder: *marked, text: {rope_parameters: {<<: *rope, mrope_section: [2, 2, 2, 2]}}}
hy_v4_vl: {placeholder: *marked, text: *mrope}
kimi_k25: {config: {projection_hidden_size: 32}}
llava_onevision1_5: {images: {temporal_patch_size: 1}}
muse_glimmer: {config: {out_hidden_size: 128}}
muse_spark: {config: {out_hidden_size: 128, audio_config: {hidden_sizes: [8, 8, 8, 8], num_hidden_layers: 4}}}
lighton_ocr: {vision: {image_size: 168}}
mistral3: &pixtral {bos: template, vision: {image_size: 168}}
mistral_large4: *pixtral
idefics2: {config: {perceiver_config: {resampler_n_latents: 8}}, processor: {image_seq_len: 8}}
inkling_mm_model: {vision: {n_layers: 2, patch_size: 20}, images: {size: {height: 20, width: 20}}}
nemotron_h_omni:
  config: {vision_hidden_size: 32}
  vision: {video_temporal_patch_size: 2}
  images: {min_num_patches: 16, max_num_patches: 64}
  classes: {feature_extractor: WhisperFeatureExtractor}
gemma4: &gemma4
  bos: template
  text: {global_head_dim: 32, sliding_window: 80}
  vision: {model_type: gemma4_vision, num_key_value_heads: 4}
  images: {max_soft_tokens: 70}
gemma4_unified: {<<: *gemma4, vision: {model_type: gemma4_unified_vision}}
diffusion_gemma:
  <<: *gemma4
  missing: It generates by diffusion, which gives no log-probabilities to compare
  like: gemma4
  roles: {audio_token: <audio>, boa_token: <boa>, eoa_token: <eoa>}
  config: {canvas_length: 8}
  text: {global_head_dim: 32, sliding_window: 80, num_experts: 4, top_k_experts: 2, moe_intermediate_size: 40}

# One square
llava: &llava {placeholder: "{}\n", bos: tokenizer, processor: {num_additional_image_tokens: 1}}
video_llava: *llava
vipllava: {<<: *llava, processor: {}, config: {vision_feature_layers: [-2, 1]}}
aria:
  config: {projector_patch_to_query_dict: {400: 8}, max_value_projector_patch_to_query_dict: 8}
  vision: {patch_size: 49, image_size: 980}
  processor: {size_conversion: {980: 8}}
deepseek_vl: &sixteen {processor: {num_image_tokens: 16}}
janus: *sixteen
got_ocr2: {placeholder: "<img>{}</img>\n", vision: &sam {image_size: 1024, output_channels: 16, window_size: 4, global_attn_indexes: []}}
deepseek_vl_hybrid:
  <<: *sixteen
  config: {high_res_vision_config: {<<: *sam, image_size: 256, global_attn_indexes: [1]}}
  images: {high_res_size: {height: 256, width: 256}}
paligemma: {images: {image_seq_length: 16}}
gemma3: &gemma3
  placeholder: <boi>
  bos: both
  config: {mm_tokens_per_image: 16, image_token_index: <image>}
  vision: {image_size: 128}
  processor: {image_seq_length: 16}
t5gemma2:
  placeholder: <boi>
  config: {image_token_index: <image>, encoder: {mm_tokens_per_image: 16}}
  images: {size: {height: 64, width: 64}}
  processor: {image_seq_length: 16}

# Tiles
llava_next: &next
  <<: *llava
  config: &grids {image_grid_pinpoints: [[56, 112], [112, 56], [112, 112], [168, 56], [56, 168]]}
llava_next_video: *next
llava_onevision: {<<: *sixteen, placeholder: "{}\n", config: *grids}
granite4_vision:
  <<: *llava
  config: {<<: *grids, downsample_rate: 1/2, deepstack_layer_map: [[-1, 0], [-2, 1]]}
  vision: {patch_size: 14, hidden_size: 64}
internvl: &intern {placeholder: "{}\n", config: {image_seq_length: 4}, images: &tiles {crop_to_patches: true, max_patches: 4}}
qianfan_ocr: {<<: *intern, placeholder: <image>}
aya_vision:
  placeholder: <image>
  bos: both
  config: {image_token_index: <|IMG_PATCH|>}
  images: *tiles
  processor: {img_size: 56, patch_size: 28, downsample_factor: 1}
cohere2_vision: {bos: template, images: {<<: *tiles, patch_size: 2}}
ovis2:
  config: {image_token_id: <IMG_ATOM>, visual_indicator_token_ids: [<IMG_START>, <IMG_GRID>, <IMG_COL>, <IMG_ROW>, <IMG_END>]}
  images: *tiles
  processor: {image_seq_length: 16}
idefics3: &smol
  cell: <row_{}_col_{}>
  vision: {patch_size: 16}
  images: {size: {longest_edge: 128}, max_image_size: {longest_edge: 64}}
  processor: {image_seq_len: 4}
smolvlm: *smol
granite_docling: {<<: *smol, vision: {image_size: 128}, images: *tiles}
lfm2_vl:
  bos: template
  cell: <|img_row_{}_col_{}|>
  text: {layer_types: [conv, full_attention, conv]}
  images: {tile_size: 64, max_tiles: 4, min_image_tokens: 2, max_image_tokens: 6}
lfm3_vl:
  text: {layer_types: [conv, sliding_attention, full_attention], sliding_window: 20}
llama4:
  config: {image_token_index: <|patch|>}
  text: {intermediate_size_mlp: 40}
  vision: {intermediate_size: 128, projector_input_dim: 40, projector_output_dim: 40, vision_output_dim: 40}
  images: {max_patches: 4}
mllama:
  text: {rope_parameters: {rope_type: default, rope_theta: 100.0}}
  vision: {num_global_layers: 1, vision_output_dim: 64}
minicpmv4_6: &minicpm {config: {insert_layer_id: 1}, vision: {patch_size: 14}, images: {scale_resolution: 112, max_slice_nums: 4}}
minicpmv4_7: *minicpm
minicpm_ocr: *minicpm
molmo2:
  config: {image_patch_id: <im_patch>, adapter_config: {vision_feature_layer: [2, 1]}}
  images: {max_crops: 2, overlap_margins: [1, 1]}
step3p7:
  text: {sliding_window: 32, layer_types: [full_attention, sliding_attention, sliding_attention]}
  vision: {image_size: 112}
  images: {patch_size: 56}
unlimited_ocr: &ocr
  bos: tokenizer
  text: {sliding_window: 3}  # It counts only a reply's tokens, and the sweep's replies are short.
  vision: {sam_config: {<<: *sam, downsample_channels: [16, 32]}}
  images: {max_patches: 2}
deepseek_ocr2: {<<: *ocr, text: {mlp_layer_types: [dense, sparse, sparse], num_experts_per_tok: 2}}

# Not tried
blip: &plain {missing: Its processor takes no chat template}
blip-2: *plain
chameleon: *plain
fuyu: *plain
git: *plain
idefics: *plain
instructblip: *plain
instructblipvideo: *plain
kosmos-2: *plain
kosmos-2.5: *plain
pix2struct: *plain
pp_formulanet: *plain
florence2: *plain
udop: *plain
vision-encoder-decoder: *plain
evolla: &other {missing: It does not reply to a chat about images}
mistral4: *other
pi0: *other
pi05: *other
shieldgemma2: *other
fast_vlm: &timm {missing: Its vision encoder needs `timm`}
gemma3n: *timm
perception_lm: *timm
