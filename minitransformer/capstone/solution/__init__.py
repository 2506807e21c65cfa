"""The capstone's reference solution. If you mean to do the capstone, stop reading here."""
