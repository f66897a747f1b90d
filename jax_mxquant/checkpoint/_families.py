"""What is known of transformers' models. A file does not say which matrices are linear layers."""

import re


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# For each `model_type` in these two, transformers 5.27 ran a tiny converted model rightly.
ANY_FORMAT = _names("""
    afmoe albert apertus apertus1p5_text arcee aria_text audioflamingo3 axk1 aya_vision bart beam
    bert bert-generation big_bird bigbird_pegasus biogpt bitnet blenderbot blenderbot-small bloom
    camembert clip codegen cohere cohere2 cohere2_moe cohere2_vision convbert cosmos3_omni cpmant
    cwm data2vec-text deberta deberta-v2 deepseek_v2 deepseek_v3 deepseek_v32 deepseek_vl
    deepseek_vl_hybrid diffllama distilbert doge dots1 electra ernie ernie4_5 ernie4_5_moe esm
    esmc eurobert evolla exaone4 exaone4_5 exaone_moe falcon_h1 flaubert flex_olmo flint fsmt
    funnel fuyu gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text gemma4_unified
    gemma4_unified_text git glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_moe_dsa glmasr
    got_ocr2 gpt_neo gpt_neox gpt_neox_japanese gpt_oss gptj granite granite_docling
    granite_speech granite_speech_plus granite_swa granitemoe granitemoe_swa granitemoehybrid
    granitemoeshared helium hubert hunyuan_v1_dense hunyuan_v1_moe hyperclovax
    hyperclovax_vision_v2 idefics2 idefics3 inkling_text internvl jais2 jamba jetmoe kolibri1
    kosmos-2.5 layoutlm led lfm2 lfm2_moe lfm2_vl lighton_ocr llama llava llava_next
    llava_next_video llava_onevision llava_onevision1_5 longcat_flash longformer m2m_100 marian
    mbart megatron-bert mellum minicpm3 minicpm_ocr minicpmv4_6 minicpmv4_7 minimax minimax_m2
    minimax_m3_vl_text ministral ministral3 mistral mistral3 mixtral mllama mobilebert moshi
    moss_transcribe_diarize mpnet mpt musicflamingo mvp nemotron nemotron_h nllb-moe nystromformer
    olmo olmo2 olmo3 olmoe omniasr opt ovis2 paligemma pegasus pegasus_x persimmon phi phi3 phimoe
    plbart prophetnet qwen2 qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_asr qwen3_moe qwen3_next qwen3_omni_moe_thinker qwen3_vl
    qwen3_vl_moe qwen4 qwen4_text rembert roberta roberta-prelayernorm roformer seed_oss smollm3
    smolvlm solar_open stablelm starcoder2 t5gemma tapas trocr ultrabert ultravbert vaultgemma
    video_llama_3 video_llava vipllava voxtral wav2vec2 whisper xglm xlm xlm-roberta
    xlm-roberta-xl yoso youtu
""")
# transformers asks these layers for their `weight` while loading, and packed ones have none.
ONLY_MXFP8 = _names("""
    falcon gpt_bigcode longt5 modernbert modernbert-decoder modernvbert mt5 nanochat neomme
    olmo_hybrid phi4_multimodal switch_transformers t5 umt5
""")
CONV1D = _names("clvp decision_transformer gpt2 imagegpt openai-gpt")
# transformers renames, splits or replaces their layers, or does not build them as nn.Linear.
MISREAD = _names("""
    altclip audio-spectrogram-transformer axk2 bailing_hybrid beit cohere_asr cohere_asr_v2
    conditional_detr cosmos3_edge d_fine deepseek_ocr2 deepseek_v4 deformable_detr deit detr
    dinov2 dinov2_with_registers dinov3_vit ergo exaone falcon_mamba gradium_phonon_tts gte
    hunyuan_vl hy_v3 hy_v4 hy_v4_vl ibert ijepa inkling_mm_model jina_embeddings_v3 kimi_k25
    lara_mini lfm3 lfm3_vl liquid_codec llama4 llama4_text lw_detr mamba maskformer minicpm5_moe
    minimax_m3_vl mistral_large4 molmo2 molmo3 nemo_speechlm nomic_bert ovis2_5 param2moe pixio
    pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4 qianfan_ocr radio rf_detr rt_detr rt_detr_v2
    sapiens2 sarvam_moe segformer swin tipsv2_dpt tipsv2_text_model unlimited_ocr vit vit_mae
    vit_msn vivit
""")

# These are matched against the names of layers.
LINEAR = re.compile(
    r".*\.\d+\.(.*\.)?(\w*(proj|dense|linear)\w*|(c_)?fc\w*|lin[12]|ffn(_output)?|w[123]|wi_[01]"
    r"|(query|key|value)(_global)?|query_key_value|c_attn|[wW]?(qkv|[qkvio])|([qkv]|out)_lin)"
)
EMBEDDING = re.compile(r"(.*\.)?(\w*(embe?d|_emb\b|relative_attention_bias)\w*|wte|wpe|shared)")
HEAD = re.compile(
    r"output|(.*\.)?(\w*(head|predictions|classifier)|cls|score|pooler|embed_out|vocab_\w+)(\..*)?"
)
ROUTER = re.compile(r"(.*\.)?(gate|router|shared_expert_gate|ffn_gate_inp)(\..*)?")
TOWER = re.compile(r"(.*\.)?(\w*(vision|visual|audio)\w*|multi_modal_projector|connector)\..*")
ENCODER = re.compile(r"(.*\.)?encoder\..*")
EXPERT = re.compile(r".*\.experts\.\d+\.\w+")

# Servers multiply by each of these sets at once, so in NVFP4 it shares one tensor scale.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
