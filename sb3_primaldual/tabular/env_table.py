"""Read the transition table that Gymnasium's toy-text environments publish."""

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.wrappers import NormalizeReward
from scipy import sparse

WRAPPERS_THAT_CHANGE_THE_TASK = (gymnasium.RewardWrapper, gymnasium.ActionWrapper, NormalizeReward)


def read_table(env: gymnasium.Env) -> tuple[sparse.coo_array, np.ndarray, np.ndarray]:
    """The transitions, expected rewards and termination probabilities in ``env.unwrapped.P``."""
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"Expected one Gymnasium environment, such as gymnasium.make('FrozenLake-v1'), not {env!r}")
    core = env.unwrapped
    name = env.spec.id if env.spec else type(core).__name__
    if not (hasattr(core, "P") and isinstance(core.observation_space, Discrete) and isinstance(core.action_space, Discrete)):
        raise ValueError(
            f"{name} has no transition table. It needs Discrete observations and actions, and env.unwrapped.P[state][action] "
            "listing (probability, next_state, reward, terminated), as in FrozenLake-v1."
        )
    _refuse_departures(env, name)
    n_states, n_actions = int(core.observation_space.n), int(core.action_space.n)
    rewards, terminations = np.zeros((2, n_states, n_actions))
    pairs, next_states, probabilities = [], [], []
    for pair, (state, action) in enumerate(np.ndindex(n_states, n_actions)):
        try:
            for probability, next_state, reward, terminated in core.P[state][action]:
                rewards[state, action] += probability * reward
                if terminated:
                    terminations[state, action] += probability
                elif 0 <= next_state < n_states:
                    pairs.append(pair)
                    next_states.append(next_state)
                    probabilities.append(probability)
                else:
                    raise ValueError(f"there is no state {next_state}")
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"P[{state}][{action}] of {name} must list (probability, next_state, reward, terminated): {error!r}"
            ) from error
    transitions = sparse.coo_array((probabilities, (pairs, next_states)), shape=(n_states * n_actions, n_states))
    return transitions, rewards, terminations


def _refuse_departures(env: gymnasium.Env, name: str) -> None:
    """Refuse what ``step`` does on top of the table."""
    if getattr(env.unwrapped, "fickle_passenger", False) and getattr(env.unwrapped, "fickle_probability", 1):
        raise ValueError(f"The table of {name} does not describe fickle_passenger=True. Make the environment without it.")
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, WRAPPERS_THAT_CHANGE_THE_TASK):
            raise ValueError(
                f"The table of {name} does not describe its wrapper {type(env).__name__}. "
                "Pass env.unwrapped for the task without it, or build the MDP from arrays."
            )
        env = env.env
