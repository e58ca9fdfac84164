# For one step on one rank. Written by `python -m tests.cuda.budgets`.
gpt3_175b/first: {launches: 57573, nccl_calls: 13905}
