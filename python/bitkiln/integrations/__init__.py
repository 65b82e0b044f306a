from bitkiln._errors import Error


def enable(library: str) -> None:
    """From now on, that library's own calls load quantized layers as bitkiln's."""
    if library != "transformers":
        raise Error(f"cannot enable {library!r}; the choices are: 'transformers'")
    from bitkiln.integrations import transformers

    transformers.enable()
