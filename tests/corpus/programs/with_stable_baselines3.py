import gymnasium
import stable_baselines3 as sb3
from counting import run, size_of
from stable_baselines3.common import callbacks
from stable_baselines3.common.monitor import Monitor


def learn(kind, environment, count, **options):
    agent = kind("MlpPolicy", environment, seed=0, device="cpu", policy_kwargs={"net_arch": [16]}, **options)
    evaluating = callbacks.EvalCallback(
        Monitor(gymnasium.make(environment)), n_eval_episodes=1, eval_freq=90, verbose=0
    )

    def one_minibatch(take, *args, **kwargs):
        batch = take(*args, **kwargs)
        count.figures.update(steps=1, samples=len(batch.actions))
        return batch

    count.wrap(getattr(agent, "rollout_buffer", None) or agent.replay_buffer, "_get_samples", one_minibatch)
    count.leave_out(agent, "collect_rollouts")
    count.leave_out(callbacks, "evaluate_policy", "evaluations")
    agent.learn(200, evaluating).save("agent")
    count.set(
        saves=1, parameters=size_of(*(part for name, part in agent.policy.named_children() if "target" not in name))
    )
    count.figures["parameters"] += sum(each.numel() for each in agent.policy.parameters(recurse=False))
    return agent.policy


def ppo(count):
    return learn(sb3.PPO, "Pendulum-v1", count, n_steps=40, batch_size=20, n_epochs=2)


def a2c(count):
    return learn(sb3.A2C, "CartPole-v1", count)


def dqn(count):
    return learn(sb3.DQN, "CartPole-v1", count, learning_starts=40, buffer_size=500)


def sac(count):
    return learn(sb3.SAC, "Pendulum-v1", count, learning_starts=170, buffer_size=500, batch_size=32)


def td3(count):
    return learn(sb3.TD3, "Pendulum-v1", count, learning_starts=170, buffer_size=500, batch_size=32)


run(globals())
