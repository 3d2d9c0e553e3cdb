"""Models that between them have every op that version 2 of the file format adds."""

MODELS = []


def golden(build):
    MODELS.append(build)
    return build
