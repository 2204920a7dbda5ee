name: Grid
