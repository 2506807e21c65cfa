"""What the lessons use and need not show: figures, exercise checks and sizes for experiments."""
