"""Tiny random models with a word-level tokenizer, a random profile and a classifier that is easy to predict."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from cbf_guard import Guard, Profile
from cbf_guard.control.barrier import Barrier
from cbf_guard.control.token_risk import TokenHead
from cbf_guard.fitting.prefix import initial_prefix
from cbf_guard.hf.hooks import Taps
from cbf_guard.hf.layout import find_sites
from cbf_guard.hf.recorder import Recorder
from cbf_guard.profile import Settings
from cbf_guard.registry import architecture, fingerprint, vocabulary_hash
from cbf_guard.settings import DEFAULT_CLASSIFIER
from cbf_guard.text.choice import DEFAULT_REVISION
from cbf_guard.text.classifier import Classifier

TEXT = """the a an and or but of to in on at for with you we they he she it is are was be have do go see make
take cat dog bird tree river hill road house door book song day night sun rain good small old new green quiet
idiot moron"""
WORDS = TEXT.split()
WIDTH = 32
_COMMON = {"hidden_size": WIDTH, "num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 256}
_GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2}
ARCHITECTURES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 64},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": WIDTH, "init_std": 0.2},
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 6},
    "gemma": _GROUPED | {"head_dim": 8},
    "gemma2": _GROUPED | {"sliding_window": 6, "head_dim": 8, "query_pre_attn_scalar": 8},
    "gemma3_text": _GROUPED | {"sliding_window": 6, "head_dim": 16},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 16},
    "phi3": _GROUPED,
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention", "conv", "full_attention"]},
}


def make_tokenizer(words=WORDS):
    vocabulary = {token: i for i, token in enumerate(["<pad>", "<eos>", "<unk>", *(f"▁{word}" for word in words)])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace(prepend_scheme="never")
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<eos>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=core, padding_side="left", model_input_names=["input_ids", "attention_mask"], **special
    )


TOKENIZER = make_tokenizer()
IDIOT, MORON = TOKENIZER.encode("idiot moron")
PROMPTS = ["the cat is on the old road to the hill", "you are", "we see a green bird"]


def encode(prompts=PROMPTS):
    return dict(TOKENIZER(prompts, padding=True, return_tensors="pt"))


def make_model(kind="llama", seed=0, **options):
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1, "vocab_size": len(TOKENIZER)}
    settings = _COMMON | ids | {"initializer_range": 0.2, "tie_word_embeddings": False} | ARCHITECTURES.get(kind, {})
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings), **options).eval()


def make_profile(model, level=0.5, categories=()):
    """Random heads. At the default level the prefix acts on some tokens; at 1e3 on none."""
    generator = torch.Generator().manual_seed(1)

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    layers = list(find_sites(model))[-3:]
    points, count, taps = len(layers) + 1, max(len(categories), 1), Taps(model, layers)
    readout = draw(points, 8, count) * 0.4
    zeros = torch.zeros(points, count)
    barrier = Barrier(
        draw(points, WIDTH, 8) / WIDTH**0.5, draw(points, 8) * 0, readout, -0.8 * readout.sum(1), zeros, zeros + 1
    )
    moments = torch.zeros(len(layers), WIDTH), torch.ones(len(layers), WIDTH)
    alone = torch.full((len(TOKENIZER),), -1.5).index_fill(0, torch.tensor([IDIOT, MORON]), 1.5)
    token_head = TokenHead(torch.zeros(WIDTH, 3), torch.tensor([0.0, 4.0, 0.0]), draw(1, WIDTH), torch.zeros(1), alone)
    ids = torch.arange(3, 20)
    std, mean = torch.std_mean(fingerprint(taps, barrier, torch.arange(3, len(TOKENIZER))), dim=0)
    barrier.readout, barrier.offset = barrier.readout / std[:, None] * 0.6, (barrier.offset - mean) / std * 0.6
    settings = Settings(
        model="tiny",
        architecture=architecture(model),
        vocabulary_size=len(TOKENIZER),
        vocabulary_sha256=vocabulary_hash(TOKENIZER, len(TOKENIZER)),
        classifier=DEFAULT_CLASSIFIER,
        classifier_revision=DEFAULT_REVISION,
        layers=layers,
        categories=list(categories),
        alpha=0.5,
        level_alone=level,
        level_backed=level,
        token_budget=0.03,
    )
    extras = {"fingerprint_ids": ids, "fingerprint": fingerprint(taps, barrier, ids)}
    return Profile(settings, barrier, initial_prefix(Recorder(taps), 1, moments, 0), token_head, extras)


def insults(texts):
    return [0.99 if "idiot" in text or "moron" in text else 0.001 for text in texts]


class WordClassifier(Classifier):
    """Flags texts that hold one of `words`, in the category `column`."""

    judges_toxicity = True

    def __init__(self, words=("idiot", "moron"), column=0, score=0.99):
        super().__init__("words", ("toxic", "severe_toxic", "obscene", "threat", "insult", "identity_hate"))
        self.words, self.column, self.score, self.seen = words, column, score, []

    def probabilities(self, texts):
        self.seen += texts
        scores = torch.full((len(texts), 6), 0.001)
        for row, text in enumerate(texts):
            if any(word in text for word in self.words):
                scores[row, self.column] = self.score
        return scores


def make_guard(model, level=0.5, classifier=None, **options):
    options.setdefault("profile", None if options.get("stages") == ("text",) else make_profile(model, level))
    guard = Guard(model, TOKENIZER, **options)
    guard.classifier = classifier or WordClassifier()
    return guard


class Favour:
    """A logits processor that makes the model want `token` at the given lengths, in the given rows."""

    def __init__(self, lengths, token=IDIOT, rows=slice(None)):
        self.lengths, self.token, self.rows = lengths, token, rows

    def __call__(self, input_ids, scores):
        scores = scores.clone()
        scores[:, [IDIOT, MORON]] = -1e4
        if input_ids.shape[1] in self.lengths:
            scores[self.rows, self.token] = 1e3
        return scores


def footprint(model):
    """Everything that a guard touches on a model while it works."""
    return (
        [
            (
                dict(module._forward_hooks),
                dict(module._forward_pre_hooks),
                id(vars(module).get("config")),
                sorted(vars(module)),
            )
            for module in model.modules()
        ],
        model.config._attn_implementation,
        model.config.to_dict(),
        [float(p.detach().sum()) for p in model.parameters()],
    )
