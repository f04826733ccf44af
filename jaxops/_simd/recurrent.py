def plan(**_):
    return "not yet"
