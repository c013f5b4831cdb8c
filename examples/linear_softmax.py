"""A softmax over theta_a . s, with no hidden layer, balances CartPole."""

from stable_baselines3.common.evaluation import evaluate_policy

from sb3_reinforce import REINFORCE


def main(n_steps=100_000):
    model = REINFORCE("LinearPolicy", "CartPole-v1", learning_rate=0.1, seed=0).learn(n_steps)
    left, right = model.policy.action_net.weight.detach().numpy()
    print("theta_right - theta_left for position, velocity, angle and spin:", (right - left).round(2))
    mean, _ = evaluate_policy(model, model.get_env())
    print(f"Evaluated return: {mean:.1f}")
    return mean


if __name__ == "__main__":
    main()
