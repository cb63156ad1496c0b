def state(dataset, position=0, **options):
    with iter(dataset) as iterator:
        assert iterator.advance(position) == position
        return iterator.save_state(**options)
