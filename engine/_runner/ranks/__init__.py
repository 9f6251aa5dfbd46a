"""Tensor parallelism, in which several ranks each hold a shard of the model and share every step.

Rank 0, the leader, is the scheduler thread. Every other rank, a follower, is a process with a
runner of its own and no scheduler. For example, two ranks share a step with an image like this:

    Rank 0 (`Leader.execute`)                   Rank 1 (`follower.py`)
    1. It sends the arrays as a `RunStep`.      A thread receives them and queues the step.
    2. Its own runner executes the step.        Its own runner executes the same step.
    3. It puts in the image's embeddings.       It has zeros in their place.
    4. The first all-reduce sums the two, so both ranks now have the embeddings.
    5. Each computes its shard of each layer, and further all-reduces sum the shards' outputs.
    6. It computes the logits and samples.      It has no LM head, and waits for a command.

A follower sends no reply to a step, because the all-reduces keep the ranks in lockstep. Block ids
mean the same on all ranks, each of which caches the keys and values of its own heads. On GPUs, the
next step may take a token that only rank 0's device has, so it first broadcasts its token ids.

The towers are not sharded. Each rank has a whole copy, and `encoder.py` deals the tiles out.
"""
