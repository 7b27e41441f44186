"""One model of cost: a run's work, times a pace that is nominal or measured."""
