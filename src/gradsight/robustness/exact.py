def exact_bridge(subject, span):
    return ()
