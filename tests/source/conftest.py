from tests.plan.conftest import lock

__all__ = ["lock"]
