"""Helpers for the tests of the SGLang adapter. Their modules need SGLang on the path."""

NEEDS_SGLANG = "needs SGLang on the path; run scripts/test tests/engines/sglang"
