"""Generating tokens and text."""

from gatework.generation.prompt_cache import PromptCache
from gatework.generation.scoring import Score, score
from gatework.generation.text import Generation, generate, stream
from gatework.generation.tokens import generate_tokens

__all__ = ["Generation", "PromptCache", "Score", "generate", "generate_tokens", "score", "stream"]
