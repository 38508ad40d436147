name: ray
