from parallel import Transfer, placement, timeline, waits_for


def _program(schedule, stage, train):
    """Each input is sent at the last moment, just before the action that needs it."""
    stage_of, ticks, program = placement(schedule), timeline(schedule), []
    for action in sorted(ticks, key=lambda action: (ticks[action].start, action)):
        if train or action.kind == "F":
            source = stage_of[(waits_for(action, len(stage_of)) or action).chunk]
            target = stage_of[action.chunk]
            if source != target and stage in (source, target):
                program.append(Transfer(source, target, action))
            if stage == target:
                program.append(action)
    return program
