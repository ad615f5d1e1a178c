"""Lets one test drive both of the Python SDK's clients."""

import asyncio
import inspect
import threading

loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()


def finish(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()


class Blocking:
    """An object of the async client, whose calls return when they are done."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return wrap(getattr(self.inner, name))

    def __call__(self, *args, **options):
        async def call():
            result = self.inner(*args, **options)
            return await result if inspect.isawaitable(result) else result

        return wrap(finish(call()))


def wrap(value):
    if isinstance(value, list):
        return [wrap(item) for item in value]
    if callable(value) or type(value).__module__.startswith("e2b.sandbox_async"):
        return Blocking(value)
    return value


def is_async(client):
    return isinstance(client, Blocking)
