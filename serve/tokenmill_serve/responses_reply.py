"""The reply of `/v1/responses`: a list of items, and events that tell how each grows."""

import itertools
from collections.abc import Iterator
from typing import Any

from tokenmill_serve.answers import Delta, Reply, event, new_id
from tokenmill_serve.backend import Order, Progress
from tokenmill_serve.responses_protocol import ResponsesBody

Event = tuple[str, dict[str, Any]]  # its type, after "response.", and its fields

_NOT_ECHOED = {"model", "input", "stream", "seed", "cache_salt"}


class ResponsesReply(Reply):
    def __init__(self, order: Order, model: str, body: ResponsesBody) -> None:
        super().__init__(order)
        self._items: list[dict[str, Any]] = []
        self._numbers = itertools.count()
        self._response = {
            **body.model_dump(exclude=_NOT_ECHOED),
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": model,
            "system_fingerprint": order.version.name,
            "status": "in_progress",
            "output": self._items,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
        }

    def whole(self, progress: Progress) -> dict[str, Any]:
        *_, (_, last) = self._grow(progress)
        return last["response"]

    def events(self, progress: Progress) -> str:
        # Each is written out as it is made, before the items change again.
        return "".join(self._event(f"response.{kind}", f) for kind, f in self._grow(progress))

    def failure(self, error: dict[str, Any]) -> str:
        return self._event(
            "error", {"error": error, "message": error["message"], "code": None, "param": None}
        )

    def _event(self, kind: str, fields: dict[str, Any]) -> str:
        return event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    def _grow(self, progress: Progress) -> Iterator[Event]:
        for delta in self.deltas(progress):
            if delta.first:
                yield from (
                    (kind, {"response": self._response}) for kind in ("created", "in_progress")
                )
            if delta.text or (delta.finish_reason and not (self._items or delta.calls)):
                yield from self._add_text(delta.text)
            for _, name, arguments in delta.calls:
                if name:
                    call = {"type": "function_call", "call_id": new_id("call_"), "name": name}
                    yield from self._open({"id": new_id("fc_"), **call, "arguments": ""})
                self._items[-1]["arguments"] += arguments
                yield "function_call_arguments.delta", self._place(delta=arguments)
            if delta.finish_reason:
                yield from self._finish(delta, progress)

    def _add_text(self, text: str) -> Iterator[Event]:
        if not self._items:
            message = {"type": "message", "role": "assistant", "content": []}
            yield from self._open({"id": new_id("msg_"), **message})
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            self._items[0]["content"].append(part)
            yield "content_part.added", self._place(content_index=0, part=part)
        self._items[0]["content"][0]["text"] += text
        yield "output_text.delta", self._place(content_index=0, delta=text, logprobs=[])

    def _open(self, item: dict[str, Any]) -> Iterator[Event]:
        if self._items:
            yield from self._close("completed")
        self._items.append(item | {"status": "in_progress"})
        yield "output_item.added", self._place(item=self._items[-1])

    def _close(self, status: str) -> Iterator[Event]:
        item = self._items[-1]
        item["status"] = status
        if item["type"] == "message":
            (part,) = item["content"]
            yield "output_text.done", self._place(content_index=0, text=part["text"], logprobs=[])
            yield "content_part.done", self._place(content_index=0, part=part)
        else:
            done = self._place(name=item["name"], arguments=item["arguments"])
            yield "function_call_arguments.done", done
        yield "output_item.done", self._place(item=item)

    def _finish(self, delta: Delta, progress: Progress) -> Iterator[Event]:
        status = "incomplete" if delta.finish_reason == "length" else "completed"
        yield from self._close(status)
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": progress.cached_tokens},
            "output_tokens": progress.tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": self.prompt_tokens + progress.tokens,
        }
        yield status, {"response": self._response | {"status": status, "usage": usage}}

    def _place(self, **fields: Any) -> dict[str, Any]:
        """Of the last item."""
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1, **fields}
