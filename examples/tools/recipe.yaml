model: Qwen/Qwen3-0.6B
chat_template_kwargs.enable_thinking: false
data: {train: builtin:arithmetic, test: builtin:arithmetic}
workflow: {tools: arithmetic.py:calculate, max_turns: 3}
reward: number
rollout: {prompts: 4, max_tokens: 64, max_prompt_tokens: 512}
lora.rank: 16
steps: 20
eval.limit: 32
