"""GLM-4.7-Flash: DeepSeek-V3 at other sizes."""

from kp.models.deepseek_v3 import build

__all__ = ["build"]
