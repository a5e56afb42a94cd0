"""The decoding loop.

The step for a token is queued before the host has seen that token, so a GPU never waits for the host:

    GPU    | choose n | step n                       | choose n + 1 | step n + 1 ...
    host              | stream n, check for the end, queue the next two |

The last step may thus be in vain. No token is chosen in vain, so the generator ends where transformers leaves it.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.stopping_criteria import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation.utils import GenerateDecoderOnlyOutput

from skinnygemm.torch._generate import _graphs
from skinnygemm.torch._generate._chooser import Chooser
from skinnygemm.torch._generate._request import Request
from skinnygemm.torch._generate._sequences import Sequences


class _Ends:
    """Knows which sequences have ended. End tokens are looked for on the host, which needs each token anyway."""

    def __init__(self, request: Request) -> None:
        criteria, self.device = request.criteria, request.prompts.device
        of_tokens = [it for it in criteria if type(it) is EosTokenCriteria]
        self.end_tokens = {token for it in of_tokens for token in it.eos_token_id.flatten().tolist()}
        self.others = [it for it in criteria if it not in of_tokens and type(it) is not MaxLengthCriteria]
        pads = any(hasattr(it, "eos_token_id") for it in criteria)
        self.padding = request.settings._pad_token_tensor.to(self.device) if pads else None
        self.ended = [False] * len(request.lengths)
        # The same on the device, once there is something to pad.
        self.mask: Tensor | None = None
        # The tokens, and whether another criterion has ended their sequences.
        on_gpu = self.device.type == "cuda"
        self.news = torch.zeros(2, len(self.ended), dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        self.tokens, self.verdicts = self.news.unbind()
        self.arrival = torch.cuda.Event() if on_gpu else None
        self.stream = torch.cuda.current_stream(self.device) if on_gpu else None

    def pad(self, tokens: Tensor) -> Tensor:
        return tokens if self.mask is None or self.padding is None else self.padding.where(self.mask, tokens)

    def send(self, text: Tensor, tokens: Tensor, scores: Any) -> None:
        self.tokens.copy_(tokens, non_blocking=True)
        if self.others:
            self.verdicts.copy_(StoppingCriteriaList(self.others)(text, scores), non_blocking=True)
        if self.arrival is not None:
            self.arrival.record(self.stream)

    def receive(self) -> bool:
        """Whether all have ended."""
        if self.arrival is not None:
            self.arrival.synchronize()
        news = zip(self.ended, *self.news.tolist(), strict=True)
        ended = [before or token in self.end_tokens or bool(verdict) for before, token, verdict in news]
        if ended != self.ended and not all(ended):
            self.mask = torch.tensor(ended, device="cpu").to(self.device, non_blocking=True)
        self.ended = ended
        return all(ended)


def run(request: Request, sequences: Sequences) -> Any:
    """Gives what transformers' loop does."""
    text, choose, ends = request.prompts, Chooser(request, sequences), _Ends(request)
    is_on_gpu = _graphs.can_capture(sequences.device)
    logits = sequences.prefill(text)
    while True:
        tokens = ends.pad(choose(text, logits))
        text = torch.cat([text, tokens[:, None]], 1)
        ends.send(text, tokens, choose.scores)
        is_full = text.shape[1] >= request.most_columns
        # A restart in vain would change the cache that the caller gets.
        runs_ahead = is_on_gpu and not is_full and text.shape[1] - 1 != request.restart
        if runs_ahead:
            logits = sequences.step(text, tokens)
        have_ended = ends.receive()
        if request.streamer is not None:
            request.streamer.put(ends.tokens.clone())
        if have_ended or is_full:
            break
        if not runs_ahead:
            logits = sequences.step(text, tokens)
    # This is how transformers warns of a text that is longer than the model's context.
    for criterion in (it for it in request.criteria if type(it) is MaxLengthCriteria):
        criterion(text[:, :-1], None)
    if request.streamer is not None:
        request.streamer.end()
    if request.fills_cache:
        fed = text.shape[1] - 1 - request.prompts.shape[1]
        sequences.cache.export(request.cache, [it + fed for it in request.lengths], text.shape[1] - 1)
    if not request.settings.return_dict_in_generate:
        return text
    outputs: dict[str, Any] = {"scores": choose.scores, "logits": choose.logits, request.cache_name: request.cache}
    return GenerateDecoderOnlyOutput(text, **outputs)  # type: ignore[arg-type]
