"""From logits to tokens, with transformers' own logits processors. They come in two runs:

- Those that look at the text, such as the repetition penalty, are called at each step.
- The warpers behind them, such as top-k, depend on the scores alone. With the draw they are some fifty small kernels,
  which take a host longer to launch than a GPU takes for a step. So they have a graph of their own.
"""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process

from skinnygemm.torch._generate import _graphs
from skinnygemm.torch._generate._request import WARPERS, Request
from skinnygemm.torch._generate._sequences import Sequences
from skinnygemm.torch._generate._workspace import Sampler

# With more scores than this the kernels outlast their launches, and a graph would only hold memory.
_MOST_CAPTURED_SCORES = 1 << 22


def _held_until(processor: Any) -> int | None:
    """The length of the text below which it bans the end tokens, if that is all that it does."""
    if type(processor) is logits_process.MinLengthLogitsProcessor:
        return processor.min_length
    is_of_new_tokens = type(processor) is logits_process.MinNewTokensLengthLogitsProcessor
    return processor.prompt_length_to_skip + processor.min_new_tokens if is_of_new_tokens else None


def _hold_back(end_tokens: Tensor, until: int, text: Tensor, scores: Tensor) -> Tensor:
    """One launch in place, for eight of transformers'."""
    return scores.index_fill_(1, end_tokens, -torch.inf) if text.shape[1] < until else scores


def _draw(warpers: list[Any], scores: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens, and the warped scores. ``torch.multinomial`` takes the greatest probability over the same noise."""
    for warper in warpers:
        scores = warper(None, scores)
    best, tokens = (scores - noise.log()).max(1)
    torch._assert_async(best.isfinite().all(), "generate: the scores have a NaN or an infinity, or allow no token")
    return tokens, scores


class Chooser:
    """``scores`` and ``logits`` are the records that the call asks for, or None."""

    def __init__(self, request: Request, sequences: Sequences) -> None:
        settings, self.sequences, self.device = request.settings, sequences, request.prompts.device
        self.samples, records = settings.do_sample, settings.return_dict_in_generate
        self.scores: Any = () if records and settings.output_scores else None
        self.logits: Any = () if records and settings.output_logits else None
        last_run = itertools.takewhile(lambda it: self.samples and type(it) in WARPERS, reversed(request.processors))
        self.warpers = list(last_run)[::-1]
        self.warping = [(type(it), vars(it).copy()) for it in self.warpers]
        self.processors, vocabulary = [], sequences.decoder.head.weight.shape[0]
        self.needs_floats = self.samples or self.scores is not None or self.logits is not None
        for processor in request.processors[: len(request.processors) - len(self.warpers)]:
            if (until := _held_until(processor)) is not None:
                ends = [it for it in processor.eos_token_id.flatten().tolist() if 0 <= it < vocabulary]
                processor = partial(_hold_back, request.prompts.new_tensor(ends, dtype=torch.int64), until)
            self.needs_floats |= until is None
            self.processors.append(processor)
        self.captures = self.device == sequences.device and len(request.lengths) * vocabulary <= _MOST_CAPTURED_SCORES
        self.draws = 0

    def _sampler(self, scores: Tensor) -> Sampler | None:
        """A draw outside the graph comes first, which loads every kernel."""
        workspace = self.sequences.workspace
        if workspace.sampler is not None and workspace.sampler.warping == self.warping and self.captures:
            return workspace.sampler
        if self.draws and self.captures and self.sequences.captures:
            with _graphs.lasting():
                inputs = torch.empty(2, *scores.shape, dtype=scores.dtype, device=scores.device).unbind()
            old, workspace.sampler = workspace.sampler, None
            graph = self.sequences.capture(partial(_draw, self.warpers, *inputs), None if old is None else old.graph)
            workspace.sampler = None if graph is None else Sampler(self.warping, inputs[0], inputs[1], graph)
            return workspace.sampler
        return None

    def _sample(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        sampler = self._sampler(scores)
        self.draws += 1
        noise = scores.new_empty(scores.shape) if sampler is None else sampler.noise
        with _graphs.LOCK:
            noise.exponential_()
        if sampler is None:
            return _draw(self.warpers, scores, noise)
        sampler.scores.copy_(scores)
        tokens, scores = sampler.graph.replay()
        return tokens, scores

    def __call__(self, text: Tensor, logits: Tensor) -> Tensor:
        """It may write to ``logits``, and the next call may overwrite its result."""
        scores = logits.to(self.device, torch.float32 if self.needs_floats else logits.dtype)
        if self.logits is not None:
            self.logits += (scores.clone(),)
        for processor in self.processors:
            scores = processor(text, scores)
        tokens, scores = self._sample(scores) if self.samples else (scores.argmax(1), scores)
        if self.scores is not None:
            self.scores += (scores.clone(),)
        return tokens
