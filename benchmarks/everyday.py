"""Four problems as an engineer would write them: in the units of the trade, with nothing normalised."""

import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def box(low, high):
    return spaces.Box(np.array(low, np.float32), np.array(high, np.float32))


class Inventory(gym.Env):
    """Order stock each day, for the day after next, against a weekly cycle of demand. The reward is the profit."""

    DAYS, CAPACITY = 60, 100_000
    PRICE, COST, STORAGE = 12.0, 7.0, 0.3

    # In stock, on its way, the demand expected when today's order arrives, days left.
    observation_space = box([0, 0, 0, 0], [CAPACITY, 30_000, 20_000, DAYS])
    action_space = box([0], [30_000])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock, self.on_its_way = 0, self.np_random.uniform(0, 50_000), 0.0
        self.mean_demand = self.np_random.uniform(6_000, 10_000)
        return self._observation(), {}

    def step(self, action):
        order = float(action[0])
        sold = min(self.stock, self._expected_demand(self.day) * self.np_random.uniform(0.7, 1.3))
        self.stock = min(self.stock - sold + self.on_its_way, self.CAPACITY)
        self.on_its_way, self.day = order, self.day + 1
        profit = self.PRICE * sold - self.COST * order - self.STORAGE * self.stock
        return self._observation(), profit, self.day == self.DAYS, False, {}

    def _expected_demand(self, day):
        return self.mean_demand * (1 + 0.5 * math.sin(2 * math.pi * day / 7))

    def _observation(self):
        demand = self._expected_demand(self.day + 2)
        return np.array([self.stock, self.on_its_way, demand, self.DAYS - self.day], np.float32)


class Fermenter(gym.Env):
    """Heat a vat for 300 steps. Cells grow best at 303 K and yield best at 310 K. The one reward is the final yield."""

    STEPS = 300

    # The vat's and the room's temperature in kelvin, cells per millilitre, grams of product, steps left.
    observation_space = box([270, 270, 0, 0, 0], [350, 310, 1e8, 3_000, STEPS])
    action_space = box([0], [5_000])  # watts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.vat = self.room = self.np_random.uniform(283, 298)
        self.cells, self.product, self.steps_left = 2e6, 0.0, self.STEPS
        return self._observation(), {}

    def step(self, action):
        self.vat += 0.1 * (self.room + 0.01 * float(action[0]) - self.vat)
        self.cells += 0.05 * math.exp(-(((self.vat - 303) / 5) ** 2)) * self.cells * (1 - self.cells / 1e8)
        self.product += 1e-7 * math.exp(-(((self.vat - 310) / 5) ** 2)) * self.cells
        self.steps_left -= 1
        done = self.steps_left == 0
        return self._observation(), self.product if done else 0.0, done, False, {}

    def _observation(self):
        return np.array([self.vat, self.room, self.cells, self.product, self.steps_left], np.float32)


class Battery(gym.Env):
    """Buy and sell power by the hour for three days. The observation is a Dict, and the reward is the cash flow."""

    HOURS, CAPACITY, EFFICIENCY = 72, 2_000.0, 0.9

    observation_space = spaces.Dict(
        {"charge": box([0], [CAPACITY]), "price": box([0], [600]), "hour": spaces.Discrete(24)}
    )  # kWh, money per MWh, time of day
    action_space = box([-500], [500])  # kW into the battery

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.charge, self.surprise = 0, 0.0, 0.0
        return self._observation(), {}

    def step(self, action):
        stored = min(max(float(action[0]), -self.charge), self.CAPACITY - self.charge)
        bought = stored / self.EFFICIENCY if stored > 0 else stored
        cash = -bought * self._price() / 1_000
        self.charge, self.hour = self.charge + stored, self.hour + 1
        self.surprise = 0.7 * self.surprise + self.np_random.uniform(-35, 35)
        return self._observation(), cash, self.hour == self.HOURS, False, {}

    def _price(self):
        return 220 - 90 * math.cos(4 * math.pi * (self.hour - 2) / 24) + self.surprise

    def _observation(self):
        return {
            "charge": np.array([self.charge], np.float32),
            "price": np.array([self._price()], np.float32),
            "hour": self.hour % 24,
        }


class Pricing(gym.Env):
    """Price the seats of a flight each day. Late buyers pay more, and all compare with a rival. The reward is sales."""

    DAYS, SEATS = 50, 180

    observation_space = box([0, 0, 50], [SEATS, DAYS, 400])  # seats left, days left, the rival's price
    action_space = box([50], [400])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seats, self.days_left, self.rival = self.SEATS, self.DAYS, self.np_random.uniform(100, 250)
        return self._observation(), {}

    def step(self, action):
        price = float(action[0])
        acceptable = self.rival * (1.5 - 0.8 * self.days_left / self.DAYS)
        sold = min(self.seats, int(self.np_random.poisson(8 / (1 + math.exp((price - acceptable) / 20)))))
        self.seats, self.days_left = self.seats - sold, self.days_left - 1
        self.rival = min(max(self.rival + self.np_random.uniform(-10, 10), 50), 400)
        return self._observation(), price * sold, self.days_left == 0 or self.seats == 0, False, {}

    def _observation(self):
        return np.array([self.seats, self.days_left, self.rival], np.float32)
