{
  global: SluiceCudaPluginV5;
  local: *;
};
