"""What `import dsquant` hooks into a library once the program imports that library."""
