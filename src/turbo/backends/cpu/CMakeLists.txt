turbo_layer(cpu SOURCES *.cpp NEEDS turbo_ops)
