"""Small random models of each supported family, in odd shapes, saved by transformers with their processors."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEMPLATE = (
    "<|start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{% for part in message.content %}{% if part.type == 'image' %}<image>"
    "{% else %}{{ ' ' if loop.first else '' }}{{ part.text }}{% endif %}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
SPECIAL = ["<pad>", "</s>", "<|start|>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
VISION = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 20}
VISION |= {"image_size": 24, "patch_size": 4}
TEXT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 28}
LLAMA = {**TEXT, "model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6}
LLAMA |= {"vocab_size": 300, "max_position_embeddings": 600, "pad_token_id": 0, "eos_token_id": 6}
SCALED = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 50.0}
SCALED |= {"original_max_position_embeddings": 32}


class Folders(dict):
    """Saves each model when it is first asked for."""

    def __init__(self, root):
        self.root = root

    def __missing__(self, family):
        self[family] = self.root / family
        for part in BUILDERS[family]():
            (shaken(part) if isinstance(part, torch.nn.Module) else part).save_pretrained(self[family])
        return self[family]


def shaken(model):
    """With no weight at 0 or 1, so that one in the wrong place shows."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.3 + ("norm" in name))
    return model


def tokenizer(ends=False, **special):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["a red green blue wall painted User Assistant what colour is it"] * 9, trainer)
    if ends:
        backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", **special)


def chat(prefix, scale, tied, **text):
    config = getattr(hf, f"{prefix}Config")(
        vision_config=VISION, text_config=LLAMA | text, scale_factor=scale, image_token_id=3, pad_token_id=0
    )
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = tied
    model = getattr(hf, f"{prefix}ForConditionalGeneration")(config)
    model.generation_config.eos_token_id = 6
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 50}, max_image_size={"longest_edge": 24})
    words = tokenizer(eos_token="<end_of_utterance>")
    return model, hf.Idefics3Processor(images, words, image_seq_len=(6 // scale) ** 2, chat_template=TEMPLATE)


def siglip():
    text = {**TEXT, "vocab_size": 300, "max_position_embeddings": 20, "projection_size": 12}
    model = hf.SiglipModel(hf.SiglipConfig(vision_config=VISION, text_config=text))
    return model, hf.SiglipImageProcessorPil(size={"height": 24, "width": 24}), tokenizer(True, eos_token="</s>")


def clip():
    letters = [*"abcdefghijklmnopqrstuvwxyz.,!"]
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    text = {**TEXT, "vocab_size": 60, "max_position_embeddings": 40, "bos_token_id": 58, "eos_token_id": 59}
    model = hf.CLIPModel(hf.CLIPConfig(vision_config=VISION, text_config=text, projection_dim=10))
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size={"height": 24, "width": 24})
    return model, images, hf.CLIPTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[])


BUILDERS = {
    "idefics3": lambda: chat("Idefics3", 3, False),
    "smolvlm": lambda: chat("SmolVLM", 2, True, rope_parameters=SCALED, attention_bias=True),
    "siglip": siglip,
    "clip": clip,
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)), tokenizer(eos_token="</s>", bos_token="<|start|>")),
}


def chat_inputs(processor, images, prompt):
    """What transformers makes of one or more images and a prompt."""
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": prompt}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=text, images=list(images), return_tensors="pt", do_image_splitting=False)


def written(model, processor, image, prompt, tokens, **options):
    """The text that transformers writes greedily."""
    inputs = chat_inputs(processor, [image], prompt)
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)[0, inputs.input_ids.shape[1] :]
    return processor.decode(ids[ids != model.generation_config.eos_token_id]).strip()


def cosines(model, folder, images, texts):
    """[images, texts], by transformers."""
    pixels = hf.AutoImageProcessor.from_pretrained(folder, backend="pil")(images, return_tensors="pt")
    length = model.config.text_config.max_position_embeddings
    padding = {"padding": "max_length", "max_length": length} if model.config.model_type == "siglip" else {}
    ids = hf.AutoTokenizer.from_pretrained(folder)(texts, return_tensors="pt", **{"padding": True} | padding).input_ids
    with torch.no_grad():
        outputs = model(input_ids=ids, **pixels)
    return outputs.image_embeds @ outputs.text_embeds.T


def logit_factor(folder):
    """By which, as the card of an exported classifier says, its logits give the calibrated probabilities."""
    _, stated, rest = (folder / "README.md").read_text().partition("logits times ")
    return float(rest.split()[0].rstrip(".")) if stated else 1
