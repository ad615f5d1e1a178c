"""A code agent of smolagents, whose model is a script."""

from smolagents import ChatMessage, CodeAgent, MessageRole, Model


class ScriptedModel(Model):
    def __init__(self, *steps):
        super().__init__(model_id="script")
        self.steps = iter(steps)

    def generate(self, messages, **options):
        content = f"<code>\n{next(self.steps)}\n</code>"
        return ChatMessage(role=MessageRole.ASSISTANT, content=content)


def test_an_agent_keeps_its_state_past_an_error_and_answers(fuller_image):
    model = ScriptedModel(
        "import os, pandas\nsales = pandas.Series(prices)\nprint(os.environ['E2B_SANDBOX_ID'])",
        "sales['pear']",
        "final_answer({'total': sales.sum()})",
    )
    with CodeAgent(
        tools=[],
        model=model,
        executor_type="e2b",
        executor_kwargs={"timeout": 3600},
    ) as agent:
        prices = {"apple": 40, "plum": 2}
        answer = agent.run("Add up the prices.", additional_args={"prices": prices})
        sandbox_id = agent.python_executor.sandbox.sandbox_id
    _, printed, failed, _ = agent.memory.steps
    assert sandbox_id in printed.observations
    assert "KeyError" in failed.error.message
    assert answer == {"total": 42}
