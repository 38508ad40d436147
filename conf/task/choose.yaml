name: choose
