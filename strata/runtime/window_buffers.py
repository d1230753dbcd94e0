"""Writes a decode window into the buffers that window.h describes, starts it, and reads its results."""

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.experts.placement import PICK, Trace
from strata.kernels import abi
from strata.kernels.devices.base import are_idle
from strata.kernels.devices.pool import Calls, Pool
from strata.planning.blueprint import Blueprint
from strata.planning.graphs import GraphKey, graphs_for_window
from strata.runtime.memory import AddressBook, array_at
from strata.runtime.stage_graphs import StageGraphs, Turns
from strata.scheduling.pictures import rows_within
from strata.scheduling.runs import Outcome, Proposal, Run


def _copied_picks(picks: NDArray[Any]) -> NDArray[Any]:
    """Copies whole words, which numpy does much faster than field by field."""
    copied: NDArray[Any] = picks.view(np.uint32).copy().view(PICK)
    return copied


class WindowBuffers:
    """One of the two sets of buffers that windows take turns with, and the window that used it last.

    The back end owns both.
    """

    def __init__(
        self, blueprint: Blueprint, pool: Pool, host: AddressBook, stages: Sequence[StageGraphs], turns: Turns
    ) -> None:
        """Without a GPU there are no `stages`."""
        program = blueprint.program
        exchange = program.exchange
        limits = program.limits
        self._blueprint = blueprint
        self._limits = limits
        self._pool = pool
        self._turns = turns
        self.stages = stages
        self.host_addresses = host

        self._window = abi.Window.from_address(host[exchange.window])
        self._mailbox = abi.Mailbox.from_address(host[exchange.mailbox])
        choice_count = limits.draft_choice(limits.drafts, 0)
        self._choices = (abi.Choice * choice_count).from_address(host[exchange.choices])
        self._placement = array_at(host[exchange.placement], exchange.placement).view(np.uint32)
        self._masks = array_at(host[exchange.masks], exchange.masks).view(np.uint32).reshape(limits.rows, -1)
        # Both sets share these, since a window that is queued behind another reads no prompt.
        picture_rows = array_at(host[exchange.picture_rows], exchange.picture_rows).view(np.float16)
        self._picture_rows = picture_rows.reshape(-1, program.shape.width)
        picks = array_at(host[exchange.picks], exchange.picks).view(PICK)
        used = program.shape.used
        draft_pick_count = limits.drafts * limits.slots * used
        self._draft_picks = picks[:draft_pick_count].reshape(-1, limits.slots, used)
        self._picks = picks[draft_pick_count:].reshape(-1, program.shape.layers, used)

        # Beside a GPU the pool answers the doorbell. Alone, it runs every step.
        has_gpu = blueprint.has_gpu
        steps_for = program.ticket_steps if has_gpu else program.window_steps
        self._calls_by_depth = [
            Calls(pool.instruction_set, steps_for(depth), lambda buffer: host.get(buffer, 0), by_ticket=has_gpu)
            for depth in range(1 + len(program.draft_chain))
        ]

        self.runs: tuple[Run, ...] = ()
        self.depth = 0  # of the window's draft chain
        self.graph_keys: tuple[GraphKey, ...] = ()

    # Starting a window

    @property
    def serial(self) -> int:
        """Is the window's number, which must grow from one launch to the next."""
        return int(self._window.serial)

    @serial.setter
    def serial(self, serial: int) -> None:
        self._window.serial = serial

    def write(self, runs: Sequence[Run], placement: NDArray[np.uint32] | None) -> None:
        window = self._window
        window.runs = len(runs)
        window.rows = 0
        window.outputs = 0
        for index, run in enumerate(runs):
            self._append(index, run)
        if placement is not None:
            self._placement[:] = placement
        self.runs = tuple(runs)
        self.depth = max(run.drafts for run in runs)
        if self.stages:
            self.graph_keys = graphs_for_window(window.rows, len(runs), self.depth)

    def launch(self) -> None:
        """Sets the pool and the GPUs to work on the window."""
        self._start_pool()
        for stage in self.stages:
            self._turns.begin(stage.device)
            stage.launch(self.graph_keys)
            self._turns.end(stage.device)

    def launch_again_without_spins(self) -> Iterator[None]:
        """Launches a window that has timed out (window.h), kernel by kernel. It yields while it waits for the pool."""
        devices = [graphs.device for graphs in self.stages]
        for run in self._window.run[: self._window.runs]:
            run.replay = 0
        self._start_pool()
        for graphs in self.stages:
            self._turns.begin(graphs.device)
            for key in graphs.own_keys(self.graph_keys):
                for launch, step in graphs.stage.graphs[key]:
                    if step in self._blueprint.program.tickets:
                        while not (are_idle(devices) and self._has_pool_answered()):
                            yield
                    if not launch.runs_beside:
                        graphs.device.launch_kernel(launch, launch.grid, graphs.arguments[step])
            self._turns.end(graphs.device)

    def _start_pool(self) -> None:
        calls = self._calls_by_depth[self.depth]
        self._pool.start(calls, ctypes.addressof(self._mailbox), ctypes.addressof(self._window))

    def _has_pool_answered(self) -> bool:
        """Returns whether the pool has done all that it has been asked for so far, or will do nothing more."""
        mailbox = self._mailbox
        return bool(mailbox.fault or mailbox.answer >= max(mailbox.bell, self.stamp(0)))

    def stamp(self, ticket: int) -> int:
        """Mirrors window.h's function."""
        return self.serial * (abi.TICKET_END + 1) + ticket

    def _append(self, index: int, run: Run) -> None:
        window = self._window
        first_row = window.rows
        count = len(run.tokens)
        for earlier, token in enumerate(run.tokens):
            position = run.position + earlier
            page = run.pages[position // abi.PAGE_TOKENS]
            row = abi.Row(token=token, position=position, slot=run.slot, page=page, earlier=earlier)
            window.row[first_row + earlier] = row
        if run.pictures:
            for index_in_run, rows in rows_within(run.pictures, range(run.position, run.position + count)):
                self._picture_rows[first_row + index_in_run :][: len(rows)] = rows
        if run.awaited is not None:
            window.row[first_row + count - 1].awaited = 1 + run.awaited
        window.rows += count

        self._append_outputs(run, first_row)
        page_after_last = (run.position + count - 1) // abi.PAGE_TOKENS + 1
        window.run[index] = abi.Run(
            first=first_row,
            count=count,
            replay=run.replay,
            sampled=run.sampled,
            output=window.outputs - run.sampled,
            next_token=run.next_token or 0,
            next_page=run.pages[min(page_after_last, len(run.pages) - 1)],
            drafts=run.drafts,
        )

    def _append_outputs(self, run: Run, first_row: int) -> None:
        """Asks for the logits of a run's scored rows, and then of those that sample."""
        window = self._window
        count = len(run.tokens)
        first_sampled = count - run.sampled
        for row in range(first_sampled - run.scored, count):
            output = abi.Output(row=first_row + row, choice=window.outputs)
            if row < first_sampled:
                output.given = True
                output.token = run.tokens[row + 1] if row + 1 < count else (run.next_token or 0)
            elif run.masks and (mask := run.masks[row - first_sampled]) is not None:
                output.masked = True
                self._masks[window.outputs] = mask[: self._masks.shape[1]]
            window.output[window.outputs] = output
            window.outputs += 1

    # Reading its results

    def has_reached(self, depth: int) -> bool:
        """Returns whether the GPU has begun this depth of the draft chain, so that earlier choices can be read."""
        return bool(self._mailbox.progress >= self.stamp(depth))

    def outcomes(self) -> list[Outcome]:
        """Returns each run's outcome, once the window has ended or has reached its draft chain."""
        choices = iter((abi.Choice * self._window.outputs).from_buffer_copy(self._choices))
        return [Outcome.of(run, list(itertools.islice(choices, run.scored + run.sampled))) for run in self.runs]

    def proposals(self, *, last_is_pending: bool = False) -> list[Proposal]:
        """Returns the draft layer's proposal for each run. If the last depth is still running, its draft is awaited."""
        known_depth = self.depth - 1 if last_is_pending else self.depth
        return [self._proposal(index, run, known_depth) for index, run in enumerate(self.runs)]

    def _proposal(self, index: int, run: Run, known_depth: int) -> Proposal:
        limits = self._limits
        least_logprob = limits.least_draft_logprob
        tokens: list[int] = []
        for depth in range(run.drafts):
            if depth == known_depth:
                return Proposal(tuple(tokens), awaited=limits.draft_choice(depth, index))
            choice = self._choices[limits.draft_choice(depth, index)]
            if not choice.logprob >= least_logprob:  # An unlikely draft ends the chain, and so does a NaN.
                break
            tokens.append(choice.token)
        return Proposal(tuple(tokens))

    def learn_awaited_tokens(self, before: "WindowBuffers") -> None:
        """Fills in the tokens that this window's runs awaited, once the window before it has ended."""
        self.runs = tuple(
            run if run.awaited is None else run._replace(tokens=(*run.tokens[:-1], before._choices[run.awaited].token))
            for run in self.runs
        )

    def trace(self) -> Trace:
        """Returns a copy of the ended window's picks."""
        # The draft layer ran for a sequence up to its first unlikely draft.
        proposals = zip(self.runs, self.proposals(), strict=True)
        depths = [min(run.drafts, 1 + len(proposal.tokens)) for run, proposal in proposals]
        draft_picks = self._picks[:0, 0]
        if any(depths):
            rows_by_depth = [sum(depth > index for depth in depths) for index in range(len(self._draft_picks))]
            draft_picks = np.concatenate([self._draft_picks[index, :rows] for index, rows in enumerate(rows_by_depth)])
        return Trace(_copied_picks(self._picks[: self._window.rows]), _copied_picks(draft_picks))
