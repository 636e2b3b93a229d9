def warm_up(driver, shapes):
    pass
