from parallel import Action


def make_schedule(name, pp, n_micro, virtual=1):
    schedule = []
    for stage in range(pp):
        actions, forwards, backwards = [], 0, 0
        while backwards < n_micro:
            if forwards < n_micro and forwards - backwards < pp - stage:
                actions.append(Action("F", stage, forwards))
                forwards += 1
            else:
                actions.append(Action("B", stage, backwards))
                backwards += 1
        schedule.append(actions)
    return schedule
