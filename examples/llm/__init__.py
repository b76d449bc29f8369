"""Interactive and batch workers share one LLM account. From a clone: `python -m examples.llm`."""
