"""What a key that nothing used may mean. It is judged by the shape of its value and the words of its name."""
