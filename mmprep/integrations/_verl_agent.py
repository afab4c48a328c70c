"""This agent loop gives vLLM the prompt that it expands into the trained one. Importing it registers it with verl.

verl expands a prompt itself, and then folds each run of media tokens for vLLM to expand again. A video of Qwen3-VL has
a run for each time step, so vLLM would put the whole video in the place of the first, and leave the others.
"""

from typing import Any

from verl.experimental.agent_loop.agent_loop import register
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop


class _ServerWithPrompt:
    def __init__(self, server: Any, prompt_ids: list[int]) -> None:
        self._server, self._prompt_ids = server, prompt_ids

    async def generate(self, **request: Any) -> Any:
        return await self._server.generate(**request | {"prompt_ids": self._prompt_ids})


@register("mmprep_single_turn_agent")
class StoredPromptAgentLoop(SingleTurnAgentLoop):
    server_manager: Any

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        # verl makes an agent loop for each rollout.
        self.server_manager = _ServerWithPrompt(self.server_manager, list(row["engine_prompt_ids"]))
        return await super().run(sampling_params, **row)
