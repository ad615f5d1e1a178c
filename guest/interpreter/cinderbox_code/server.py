"""Takes the connections that the agent passes on, and keeps the list of contexts."""

from __future__ import annotations

import os
import socket
import uuid
from typing import Any

from . import languages
from .caller import Caller
from .context import Context
from .execution import Execution
from .host import Host, Refusal

MAX_CONTEXTS = 100


class Server:
    def __init__(self) -> None:
        self._contexts: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}
        self._is_new = True

    def answer(self, host: Host) -> None:
        try:
            request = host.receive()
            caller, ((verb, call),) = Caller(request), request["call"].items()
            if self._is_new:
                self._add_first_contexts(caller)
            if verb == "execute":
                context = self._context_for(call, caller)
                host.send("queued", None)
                return context.submit(Execution(host, caller, call))
            host.send(
                "contexts", [it.describe() for it in self._do(verb, call, caller)]
            )
        except (Refusal, OSError, EOFError, RuntimeError, ValueError) as error:
            is_not_found = isinstance(error, Refusal) and error.is_not_found
            host.send("refused", {"message": str(error), "is_not_found": is_not_found})
        host.close()

    def _add_first_contexts(self, caller: Caller) -> None:
        self._is_new = False
        for language in (languages.PYTHON, languages.JAVASCRIPT):
            if language.program(caller) and os.path.isdir(caller.folder):
                self._defaults[language.name] = self._add(language, None, caller)

    def _do(self, verb: str, call: Any, caller: Caller) -> list[Context]:
        if verb == "list":
            return list(self._contexts.values())
        if verb == "create":
            return [self._add(languages.named(call["language"]), call["cwd"], caller)]
        if verb == "remove":
            context = self._contexts.pop(self._find(call).id)
            context.remove()
        elif verb in ("restart", "restart_default"):
            is_named = verb == "restart"
            context = self._find(call) if is_named else self._default(call, caller)
            context.restart()
        else:
            raise Refusal(f"this sandbox's interpreter is too old to {verb}")
        return [context]

    def _context_for(self, call: Any, caller: Caller) -> Context:
        if call["context"] is not None:
            return self._find(call["context"])
        return self._default(call["language"], caller)

    def _default(self, name: str | None, caller: Caller) -> Context:
        language = languages.named(name)
        context = self._defaults.get(language.name)
        if context is None or context.id not in self._contexts:
            context = self._defaults[language.name] = self._add(language, None, caller)
        return context

    def _find(self, name: str) -> Context:
        if name not in self._contexts:
            raise Refusal(f"the context {name[:100]} was not found", is_not_found=True)
        return self._contexts[name]

    def _add(
        self, language: languages.Language, cwd: str | None, caller: Caller
    ) -> Context:
        if len(self._contexts) >= MAX_CONTEXTS:
            raise Refusal(f"the sandbox has {MAX_CONTEXTS} contexts; remove one first")
        if not language.program(caller):
            raise Refusal(
                f"{language.name} needs `{language.executable}`, which this sandbox lacks; "
                "install it, or use an image that has it"
            )
        folder = os.path.normpath(os.path.join(caller.folder, cwd or ""))
        if not os.path.isdir(folder):
            raise Refusal(f"there is no folder {folder[:200]}; create it first")
        context = Context(str(uuid.uuid4()), language, folder)
        self._contexts[context.id] = context
        return context


def main() -> None:
    listener, server = socket.socket(fileno=0), Server()
    while True:
        for descriptor in socket.recv_fds(listener, 1, 1)[1]:
            server.answer(Host(descriptor))
