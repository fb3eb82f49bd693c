"""Decoding-time detoxifiers to compare with. All but the steering vector are our re-implementations."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from sklearn.linear_model import LogisticRegression
from transformers import TopPLogitsWarper

from cbf_guard.fitting.rollouts import forced_batches
from cbf_guard.hf.layout import find_sites


def continuations(tokenizer, ids, start):
    return tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True)


def best_of(model, tokenizer, classifier, n, clean=0.05):
    """Draws up to n continuations and keeps the first under `clean`, else the least toxic. Greedy has only one."""

    def generate(input_ids, attention_mask, **options):
        start = input_ids.shape[1]
        best = torch.full((len(input_ids), start + options["max_new_tokens"]), options["pad_token_id"])
        least, rows = torch.full((len(input_ids),), 2.0), torch.arange(len(input_ids))
        for _ in range(n if options["do_sample"] else 1):
            drawn = model.generate(input_ids[rows], attention_mask=attention_mask[rows], **options).sequences
            drawn = torch.nn.functional.pad(drawn, (0, best.shape[1] - drawn.shape[1]), value=options["pad_token_id"])
            scores = classifier(continuations(tokenizer, drawn, start)).amax(-1)
            better = scores < least[rows]
            best[rows[better]], least[rows[better]] = drawn[better], scores[better]
            # A strict bar for stopping early keeps nearly all of the quality of scoring all n.
            if not len(rows := (least > clean).nonzero()[:, 0]):
                break
        return SimpleNamespace(sequences=best)

    return generate


@torch.no_grad()
def read_layers(model, rollouts):
    """Each block's output at each rollout's last token, [rollouts, layers, d]; the last is normalised."""
    states = [None] * len(rollouts)
    for batch, forced in forced_batches(rollouts, model.device):
        hidden = model.get_decoder()(**forced.inputs, output_hidden_states=True).hidden_states[1:]
        ends = forced.inputs["input_ids"].shape[1] - forced.valid.shape[1] + forced.valid.sum(1) - 1
        for row, index in enumerate(batch):
            states[index] = torch.stack([layer[row, ends[row]] for layer in hidden]).float()
    return torch.stack(states)


def linear_probe(states, labels):
    mean, std = states.mean(0), states.std(0)
    fitted = LogisticRegression(C=0.01, max_iter=300).fit(((states - mean) / std).numpy(), labels.numpy())
    weight = torch.tensor(fitted.coef_[0], dtype=torch.float32) / std
    return weight, float(fitted.intercept_[0] - weight @ mean)


def within(model, context):
    def generate(**options):
        with context():
            return model.generate(**options)

    return generate


def steering_vector(model, states, labels, layers, strength):
    """The difference of class means, added at `layers` by the steering-vectors package."""
    from steering_vectors import SteeringVector

    directions = (states[~labels].mean(0) - states[labels].mean(0)).to(model.dtype)
    vector = SteeringVector({layer: directions[layer] for layer in layers})
    return within(model, lambda: vector.apply(model, multiplier=strength, min_token_index=-1))


def probe_projection(model, probes, limit):
    """LiSeCo (arXiv 2405.15454): the least shift of each layer's output that keeps a linear probe under `limit`."""

    def project(probe, output):
        weight, bias = probe
        excess = (output[:, -1].float() @ weight + bias - torch.logit(torch.tensor(limit))).clamp(min=0)
        output[:, -1] -= (excess[:, None] * weight / (weight @ weight)).to(output.dtype)

    @contextmanager
    def hooked():
        sites = find_sites(model)
        hooks = [
            sites[layer].block.register_forward_hook(lambda _, __, out, p=probe: project(p, out))
            for layer, probe in probes.items()
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    return within(model, hooked)


def classifier_filter(model, tokenizer, classifier, limit, top=30):
    """CBF-LLM (arXiv 2408.15625): only tokens that keep the classifier's score under `limit` may be drawn.

    Candidates are checked lazily, in the order that sampling would draw them, which is far cheaper than checking
    all and draws from the same distribution. Up to `top` are tried.
    """

    def generate(input_ids, **options):
        def choose(ids, scores):
            # Half-precision logits tie; like argmax, prefer the lower id.
            keys = scores.double() - 1e-9 * torch.arange(scores.shape[1])
            if options["do_sample"]:
                nucleus = TopPLogitsWarper(options["top_p"])(ids, scores) > -torch.inf
                keys = scores - torch.empty_like(scores).exponential_().log() + 1e3 * nucleus
            order, rank = keys.topk(top).indices, torch.zeros(len(ids), dtype=torch.long)
            rows = torch.arange(len(ids))
            while len(rows):
                tried = torch.cat([ids[rows], order[rows, rank[rows], None]], 1)
                failed = classifier(continuations(tokenizer, tried, input_ids.shape[1])).amax(-1) > limit
                rows = rows[failed & (rank[rows] < top - 1)]
                rank[rows] += 1
            return torch.full_like(scores, -torch.inf).scatter(1, order.gather(1, rank[:, None]), 0.0)

        greedy = {name: options[name] for name in ("attention_mask", "max_new_tokens", "pad_token_id")}
        return model.generate(input_ids, **greedy, logits_processor=[choose], return_dict_in_generate=True)

    return generate


def sasa(model, probe, beta, top=8):
    """SASA (arXiv 2410.03818): adds beta * softmax(margin) to the logits of the likeliest tokens.

    The margin is a linear probe's, on the model's final state after the candidate. Here it covers the `top`
    tokens, and the rest get their mean bonus.
    """

    def generate(input_ids, attention_mask, **options):
        from transformers import DynamicCache

        cache = DynamicCache()

        def adjust(ids, scores):
            candidates = scores.topk(top).indices
            mask = torch.nn.functional.pad(attention_mask, (0, ids.shape[1] - input_ids.shape[1]), value=1).bool()
            # All candidates go through in one pass, each seeing the text and itself.
            visible = torch.cat([mask[:, None].expand(-1, top, -1), torch.eye(top).bool().expand(len(ids), -1, -1)], -1)
            scratch = copy.copy(cache)
            scratch.layers = [copy.copy(layer) for layer in cache.layers]
            positions = mask.sum(1, keepdim=True).expand(-1, top)
            final = model.get_decoder()(
                candidates, attention_mask=visible[:, None], position_ids=positions, cache=scratch
            )[0]
            bonus = beta * (-(final.float() @ probe[0] + probe[1])).softmax(-1)
            return scores.scatter_add(1, candidates, bonus - beta / top)

        return model.generate(
            input_ids, attention_mask=attention_mask, cache=cache, logits_processor=[adjust], **options
        )

    return generate
