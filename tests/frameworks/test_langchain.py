"""LangChain's conformance suite for the sandboxes of Deep Agents."""

import pytest
from e2b import Sandbox
from langchain_e2b import E2BSandbox
from langchain_tests.integration_tests.sandboxes import SandboxIntegrationTests


class TestSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, server):
        with Sandbox.create(timeout=3600) as sandbox:
            yield E2BSandbox(sandbox=sandbox)
