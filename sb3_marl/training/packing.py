class Packing:
    pass
