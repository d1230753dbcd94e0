"""Streams one reply while another is generated, from an asyncio program.

Usage: python stream_with_asyncio.py MODEL
"""

import asyncio
import sys

import strata


async def main(model: str) -> None:
    async with strata.open_engine(model) as engine:
        river = asyncio.create_task(engine.chat([{"role": "user", "content": "Name a river."}], max_tokens=8))
        async with engine.stream([{"role": "user", "content": "Why is the sky blue?"}], max_tokens=64) as events:
            async for event in events:
                if isinstance(event, strata.Text):
                    print(event.text, end="", flush=True)
        reply = await river
        print(f"\nMeanwhile: {reply.text}")


asyncio.run(main(sys.argv[1]))
